"""Exports of the demo's blend in other programs. `nox -s engines` installs those, and runs this."""

import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest

from prism_infer import Policy, export
from servers import free_port, running

pytestmark = pytest.mark.skipif("ENGINE_TOOLS" not in os.environ, reason="needs what `nox -s engines` installs")

TOOLS, POLICY = (Path(os.environ.get(name, "")) for name in ("ENGINE_TOOLS", "ENGINE_POLICY"))
QUESTION, TOKENS = "What is a violin?", 48
CHAT = [{"role": "user", "content": QUESTION}]
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # as SmolLM2's template writes
ENDS = {"brief": {"brief": 1, "thorough": 0}, "thorough": {"brief": 0, "thorough": 1}}
UNDER_TRANSFORMERS_4 = """
import importlib.util, json, sys, peft, torch, transformers
assert transformers.__version__.startswith("4.") and not importlib.util.find_spec("prism_infer")
folder, adapter, question, tokens = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
chat = [{"role": "user", "content": question}]
ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
for kind, source in (transformers.AutoModelForCausalLM, folder), (peft.AutoPeftModelForCausalLM, adapter):
    model = kind.from_pretrained(source, dtype=torch.float32)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(input_ids=ids, max_new_tokens=int(tokens), **options)
    text = tokenizer.decode(output.sequences[0, ids.shape[1] :], skip_special_tokens=True)
    print(json.dumps([text, torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()]))
"""


@pytest.fixture(scope="module")
def policy():
    return Policy.from_pretrained(POLICY, dtype="float32")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, weights in ENDS.items():
        export(POLICY, folder / name, weights=weights, dtype="float32")
        export(POLICY, folder / f"{name}-adapter", weights=weights, adapter=True)
    export(POLICY, folder / "default", dtype="float32")
    export(POLICY, folder / "adapters", adapter=True, gguf=True)
    return folder


@pytest.fixture(scope="module")
def ollama(exports):
    """Its URL, and a function that imports a model folder and returns the GGUF file that it became."""
    program, port = TOOLS / "ollama/bin/ollama", free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_KEEP_ALIVE": "0"}
    environment = os.environ | own | {"HOME": str(exports), "OLLAMA_MODELS": str(exports / "ollama")}

    def call(*words):
        return subprocess.run([program, *words], cwd=exports, env=environment, check=True, capture_output=True).stdout

    def create(name, folder):
        (exports / "Modelfile").write_text(f"FROM {folder}\nSYSTEM {SYSTEM}\n")
        call("create", name)
        return re.search(r"^FROM (.*)", call("show", name, "--modelfile").decode(), re.MULTILINE)[1]

    with running([program, "serve"], port, "/api/version", env=environment) as server:
        yield server.url, create


def post(url, **body):
    return httpx.post(url, json=body, timeout=300).raise_for_status().json()


@pytest.mark.parametrize("end", ENDS)
def test_transformers_4_gives_the_policys_logprobs(policy, exports, end):
    arguments = [exports / end, exports / f"{end}-adapter", QUESTION, str(TOKENS)]
    command = [TOOLS / "transformers-4/bin/python", "-I", "-c", UNDER_TRANSFORMERS_4, *arguments]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    (ours,) = policy.generate([QUESTION], ENDS[end], max_new_tokens=TOKENS)
    assert len(printed) == 2
    for text, logprobs in map(json.loads, printed):
        print(f"\n{end}: largest gap {max(abs(a - b) for a, b in zip(logprobs, ours.logprobs, strict=True)):.1e}")
        assert (text, logprobs) == (ours.text, pytest.approx(ours.logprobs, abs=1e-4))


def test_ollama_answers_as_each_export_was_weighted(policy, exports, ollama):
    (url, create), replies = ollama, {}
    for end, weights in ENDS.items():
        create(end, exports / end)
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": TOKENS, "num_thread": 1}
        replies[end] = post(f"{url}/api/chat", model=end, messages=CHAT, stream=False, options=options)
        print(f"\n{end}: {(text := replies[end]['message']['content'])}")
        assert text.split()[:8] == policy.generate([QUESTION], weights, max_new_tokens=TOKENS)[0].text.split()[:8]
    assert replies["brief"]["done_reason"] == "stop"
    assert replies["thorough"]["eval_count"] > 1.5 * replies["brief"]["eval_count"]


def test_llama_server_steers_each_request_by_scales(policy, exports, ollama):
    manifest, port = json.loads((exports / "adapters/adapters.json").read_text()), free_port()
    files = ",".join(str(exports / "adapters" / folder / "adapter.gguf") for folder in manifest["rewards"].values())
    model = ollama[1]("default", exports / "default")  # which has the shared adapter in it
    flags = ["--model", model, "--lora", files, "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    lengths = {}
    with running([TOOLS / "llama.cpp/bin/llama-server", *flags], port) as server:
        for end, weights in ENDS.items():
            scales = [weights[name] - default for name, default in manifest["default_weights"].items()]
            lora = [{"id": index, "scale": scale} for index, scale in enumerate(scales)]
            options = {"max_tokens": TOKENS, "temperature": 0, "logprobs": True}
            reply = post(f"{server.url}/v1/chat/completions", messages=CHAT, lora=lora, **options)["choices"][0]
            logprobs = [token["logprob"] for token in reply["logprobs"]["content"]]
            expected = policy.generate([QUESTION], weights, max_new_tokens=8)[0].logprobs
            gap = max(abs(a - b) for a, b in zip(logprobs[:8], expected, strict=True))
            print(f"\n{end}, largest gap {gap:.3f}: {reply['message']['content']}")
            assert gap < 0.05  # its weights and its cache are float16
            lengths[end] = len(logprobs)
    assert lengths["thorough"] > 1.5 * lengths["brief"]
