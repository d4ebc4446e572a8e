"""What `prism-infer export` writes gives the policy's log-probs, with none of our packages."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from blends import plain_logprobs, widen_steering
from families import auto_class, save_family
from prism_infer import Policy, PrismError, Sampling, export
from prism_infer.cli import main
from runs import even, low, train

WEIGHTS = {"low": 0.9, "even": 0.1}
SCORE = """
import json, sys, torch
sys.modules.update(dict.fromkeys(["prism_core", "prism_infer", "prism_train"]))
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM
ids = torch.tensor([json.loads(sys.argv[3])])
for kind, folder in (AutoModelForCausalLM, sys.argv[1]), (AutoPeftModelForCausalLM, sys.argv[2]):
    print(kind.from_pretrained(folder)(ids).logits.log_softmax(-1)[0, :-1].gather(1, ids[0, 1:, None])[:, 0].tolist())
"""


def trained(base, run, **settings):
    train(base, run, **{"method": "blend", "max_steps": 2} | settings)
    if settings.get("method", "blend") == "blend":
        widen_steering(run)
    return str(run)


def sample(run, weights, **steering):
    policy, sampling = Policy.from_pretrained(run, dtype="float32"), Sampling(max_new_tokens=9, temperature=1, seed=0)
    (request,) = policy.requests(["hello"], sampling, weights=weights, **steering)
    (reply,) = policy.decode([request])
    return request.prompt_ids, reply.token_ids, pytest.approx(reply.logprobs, abs=1e-4)


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


@pytest.mark.parametrize("settings", [{"lora_alpha": 5}, {"lora_rank": 0}, {"method": "gdpo"}])
def test_the_model_and_the_adapter_are_the_policy(base_model, tmp_path, settings):
    run, (model, adapter) = trained(base_model, tmp_path / "run", **settings), (tmp_path / name for name in "ma")
    steering = {} if "method" in settings else {"weights": WEIGHTS, "strength": 2}
    flags = ["--weights", "low=9,even=1", "--strength", "2"] if steering else []
    main(["export", run, "--out", str(model), *flags])
    main(["export", run, "--out", str(adapter), "--adapter", *flags])
    prompt, reply, expected = sample(run, **{"weights": None} | steering)
    command = [sys.executable, "-c", SCORE, model, adapter, json.dumps([*prompt, *reply])]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [json.loads(line)[len(prompt) - 1 :] for line in printed] == [expected, expected]
    assert names(model) == names(base_model)
    assert names(adapter) - {"base"} == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_an_adapter_per_reward_steers_by_its_scale(base_model, tmp_path, lora_rank):
    settings = {"rewards": {"../low": low, "even": even}, "reward_weights": {"../low": 1, "even": 3}}
    run, out = trained(base_model, tmp_path / "run", lora_rank=lora_rank, **settings), tmp_path / "out"
    export(run, out, adapter=True)
    manifest, weights = json.loads((out / "adapters.json").read_text()), {"../low": 0.9, "even": 0.1}
    assert names(out) == {"adapters.json", "shared" if lora_rank else "base", "reward-..%2Flow", "reward-even"}
    scales = {manifest["rewards"][name]: weights[name] - manifest["default_weights"][name] for name in weights}
    model = AutoModelForCausalLM.from_pretrained(base_model if lora_rank else out / "base")
    for folder, scale in (scales | ({manifest["shared"]: 1} if lora_rank else {})).items():
        model = PeftModel.from_pretrained(model, out / folder)
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.set_scale("default", scale)
        model = model.merge_and_unload()
    prompt, reply, expected = sample(run, weights)
    assert plain_logprobs(model, prompt, reply).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "targets"), [("gemma3", None), ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"])]
)
def test_layers_that_have_only_the_shared_adapter_keep_it(tmp_path, kind, targets):
    base = save_family(tmp_path / "base", kind)
    run = trained(base, tmp_path / "run", lora_target_modules=targets)
    export(run, tmp_path / "out", weights=WEIGHTS, adapter=True)
    model = PeftModel.from_pretrained(auto_class(kind).from_pretrained(base), tmp_path / "out")
    prompt, reply, expected = sample(run, WEIGHTS)
    assert plain_logprobs(model, prompt, reply).tolist() == expected


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3", "gpt2"])
def test_a_fully_trained_blend_exports_whatever_its_layers_are_called(tmp_path, kind):
    run = trained(save_family(tmp_path / "base", kind), tmp_path / "run", lora_rank=0, learning_rate=1e-3)
    export(run, tmp_path / "out", weights=WEIGHTS)
    prompt, reply, expected = sample(run, WEIGHTS)
    assert plain_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), prompt, reply).tolist() == expected


def test_a_model_is_written_in_the_precision_that_it_trained_in(base_model, tmp_path):
    run = trained(base_model, tmp_path / "run", dtype="bfloat16")
    for dtype, wanted in ((None, torch.bfloat16), ("float32", torch.float32)):
        export(run, out := tmp_path / str(dtype), dtype=dtype)
        assert {x.dtype for x in load_file(out / "model.safetensors").values()} == {wanted}
        assert AutoModelForCausalLM.from_pretrained(out).dtype == wanted


def test_gguf_has_llama_cpps_names_and_order_of_rows(base_model, tmp_path):
    export(trained(base_model, tmp_path / "run"), tmp_path / "out", weights=WEIGHTS, adapter=True, gguf=True)
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "out/adapter.gguf").tensors}
    peft = load_file(tmp_path / "out/adapter_model.safetensors")
    key, value = (peft[f"base_model.model.model.layers.1.self_attn.{name}_proj.lora_B.weight"] for name in "kv")
    assert len(written) == len(peft) and written["blk.1.attn_v.weight.lora_b"].tolist() == value.tolist()
    assert written["blk.1.attn_k.weight.lora_b"][:9].tolist() == key[[0, 4, 1, 5, 2, 6, 3, 7, 8]].tolist()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"method": "prism"}, {}, "Use prism-train distill"),
        ({"method": "gdpo"}, {"weights": WEIGHTS}, "cannot be steered"),
        ({"method": "gdpo", "lora_rank": 0}, {"adapter": True}, "leave --adapter out"),
        ({}, {"gguf": True}, "add --adapter"),
    ],
)
def test_a_refusal_leaves_nothing_behind(base_model, tmp_path, settings, options, message):
    with pytest.raises(PrismError, match=message):
        export(trained(base_model, tmp_path / "run", **settings), tmp_path / "out", **options)
    assert not list(tmp_path.glob("out/*"))


def test_nothing_is_overwritten(base_model, tmp_path):
    with pytest.raises(PrismError, match="is not empty"):
        export(trained(base_model, tmp_path), base_model)
