"""Each architecture decodes and trains as its own forward pass has it, or is refused in words."""

import contextlib
import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from blends import widen_steering
from families import CONFIGS, FAMILIES, auto_class, save_family
from prism_infer import Policy, PrismError, Sampling, export
from prism_train import distill
from runs import low, train
from tiny import make_tokenizer, save_model

PROMPTS = ["hi", "yo", "a longer one", "x" * 24]  # short and long for every window, and for LongRoPE


def documented_paths():
    """The table in the manual, whose cells list architectures under the path that they take."""
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    header, _, *rows = (line.split("|")[2:-1] for line in page.splitlines() if re.match(r"\|(.*\|){5}", line))
    cells = (pair for row in rows for pair in zip(header, row, strict=True))
    return {kind: path.strip().lower() for path, cell in cells for kind in re.findall(r"`(\w+)`", cell)}


def stock(kind, folder):
    return auto_class(kind).from_pretrained(folder, attn_implementation="eager").eval()


@torch.no_grad()
def plain_logprobs(model, policy, request, tokens):
    """A forward pass for each token and branch, alone and uncached."""
    prompt, logprobs = list(request.prompt_ids), []
    for done, token in enumerate(tokens):
        logits = 0
        for coefficient, offset in zip(request.coefficients, policy.scaled_offsets, strict=True):
            shift = torch.nn.functional.pad(offset, (0, 0, len(prompt) - len(offset), done))
            with model.get_input_embeddings().register_forward_hook(lambda _, __, out, shift=shift: out + shift):
                own = model(input_ids=torch.tensor([prompt + tokens[:done]]), use_cache=False).logits[0, -1]
            logits = logits + coefficient * own
        logprobs.append(logits[: len(policy.tokenizer)].log_softmax(-1)[token].item())
    return logprobs


def check_decoding(policy, model):
    requests = [
        policy.requests([prompt], Sampling(max_new_tokens=length, temperature=1, seed=length, ignore_eos=True))[0]
        for prompt, length in zip(PROMPTS, (2, 9, 3, 2), strict=True)
    ]
    for request, reply in zip(requests, policy.decode(requests, max_batch_size=3), strict=True):
        assert reply.logprobs == pytest.approx(plain_logprobs(model, policy, request, reply.token_ids), abs=1e-3)


def test_the_manual_lists_every_architecture():
    assert documented_paths().keys() == CONFIGS.keys() and len(CONFIGS) >= 25


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_architecture(kind, tmp_path):
    base, path = save_family(tmp_path / "base", kind), documented_paths()[kind]
    if path == "refused":
        with pytest.raises(PrismError, match=f"cannot use this {kind} model: "):
            train(base, tmp_path / "run")
        return
    metrics = train(base, tmp_path / "run", max_steps=2, max_completion_length=10)
    assert all(row["sampler_logprob_gap"] < 1e-3 < row["grad_norm"] for row in metrics)
    policy = Policy.from_pretrained(tmp_path / "run", dtype="float32")
    assert policy.model.prism_path == path and policy.model.prism_head and policy.offsets.flatten(1).any(1).all()
    policy.offsets.normal_(std=0.5, generator=torch.Generator().manual_seed(0))
    check_decoding(policy, PeftModel.from_pretrained(stock(kind, base), tmp_path / "run/policy").eval())


@pytest.mark.parametrize("kind", [kind for kind, path in documented_paths().items() if path != "refused"])
def test_a_blend_of_an_architecture_decodes_as_its_exports(kind, tmp_path):
    run, base = tmp_path / "run", save_family(tmp_path / "base", kind)
    metrics = train(base, run, method="blend", max_steps=2, max_completion_length=10, blend_learning_rate=1e-2)
    assert all(row["sampler_logprob_gap"] < 1e-3 < row["grad_norm"] for row in metrics)
    widen_steering(run)
    policy, weights = Policy.from_pretrained(run, dtype="float32"), {"low": 1, "even": 0}
    export(run, tmp_path / "plain", weights=weights)
    sampling = Sampling(max_new_tokens=5, temperature=1, seed=0, ignore_eos=True)
    requests = policy.requests([*PROMPTS[::3], "hi"], sampling, weights=[weights, weights, {"low": 0, "even": 1}])
    plain = Policy.from_base(tmp_path / "plain", dtype="float32")
    ours, exported = policy.decode(requests), plain.decode(plain.requests([*PROMPTS[::3], "hi"], sampling))
    same = [a.logprobs == pytest.approx(b.logprobs, abs=1e-3) for a, b in zip(ours, exported, strict=True)]
    assert same == [True, True, False]


@pytest.mark.parametrize("kind", CONFIGS)
def test_rounding_in_bfloat16_changes_no_path(kind, tmp_path):
    path = "refused"
    with contextlib.suppress(PrismError):
        path = Policy.from_base(save_family(tmp_path, kind), dtype="bfloat16").model.prism_path
    assert path == documented_paths()[kind]


def test_lora_on_fused_experts_is_merged(tmp_path):
    base = save_family(tmp_path / "base", "qwen3_moe")
    metrics = train(base, tmp_path / "run", max_steps=2, lora_target_modules=["gate_proj", "up_proj", "down_proj"])
    assert metrics[-1]["sampler_logprob_gap"] < 1e-4
    adapted = PeftModel.from_pretrained(stock("qwen3_moe", base), tmp_path / "run/policy").eval()
    check_decoding(Policy.from_pretrained(tmp_path / "run", dtype="float32"), adapted)


def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
    base = save_family(tmp_path, "qwen2", max_position_embeddings=16, rope_parameters=rope)
    policy = Policy.from_base(base, ["a"], dtype="float32")
    check_decoding(policy, stock("qwen2", base))
    with pytest.raises(PrismError, match="over the limit of 64"):
        policy.generate(["hi"], max_new_tokens=60)


def test_quantised_and_broken_weights_are_refused(tmp_path):
    config = Path(save_model(tmp_path), "config.json")
    policy = Policy.from_base(tmp_path)
    policy.model.model.norm.weight[0] = torch.nan
    policy.save_pretrained(tmp_path / "broken")
    with pytest.raises(PrismError, match="not finite"):
        Policy.from_pretrained(tmp_path / "broken")
    quantised = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantised))
    with pytest.raises(PrismError, match="is quantised"):
        Policy.from_base(tmp_path)


@pytest.mark.parametrize(("kind", "lora_rank"), [("llama", 0), ("gemma2", 4), ("falcon", 4)])
def test_ids_that_pad_the_vocabulary_are_never_sampled(kind, lora_rank, tmp_path):
    base, seen = save_family(tmp_path / "base", kind, vocab_size=600), []

    def notes(completion_ids, **_):
        seen.extend(token for ids in completion_ids for token in ids)
        return low(completion_ids)

    metrics = train(base, tmp_path / "run", rewards={"low": notes}, beta=0.1, lora_rank=lora_rank)
    assert max(seen) < len(make_tokenizer()) and all(row["sampler_logprob_gap"] < 1e-4 for row in metrics)
    report = distill(tmp_path / "run", tmp_path / "plain", rewards={}, max_steps=1, dtype="float32", progress=False)
    assert 0 <= report["kl_per_token"] < 10


@pytest.mark.parametrize("kind", FAMILIES["multimodal"])
def test_an_export_loads_as_its_base_does_and_stops_where_the_policy_stops(kind, tmp_path):
    base, out = Path(save_family(tmp_path / "base", kind)), tmp_path / "plain"
    (base / "preprocessor_config.json").write_text('{"size": 8}')
    (base / "generation_config.json").write_text('{"eos_token_id": 7, "temperature": 0.6}')  # which cannot be saved
    train(str(base), tmp_path / "run", max_steps=1)
    weights = {"low": 1, "even": 1}
    distill(
        tmp_path / "run",
        out,
        weights=weights,
        rewards={},
        max_steps=1,
        prompts_per_step=2,
        dtype="float32",
        progress=False,
    )
    model, report = auto_class(kind).from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and type(model) is type(stock(kind, base))
    assert model.generation_config.eos_token_id == [2, 7]
    assert {path.name for path in out.iterdir()} == {path.name for path in base.iterdir()} | {"distill_report.json"}
