import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import GenerationConfig

from prism_infer import Policy, Preset, PrismError
from prism_infer.model.lora import round_unbiased
from prism_infer.model.products import prepacked
from prism_infer.policy.storage import save_preset
from prism_infer.prompts.encoding import closing_length, encode_prompt, encode_text
from tiny import make_model, make_policy, make_tokenizer, save_model


def tokens(policy, **options):
    return [out.token_ids for out in policy.generate(["hi", "there"], max_new_tokens=8, **options)]


@pytest.fixture
def saved(tmp_path):
    make_policy().save_pretrained(tmp_path / "policy")
    return tmp_path / "policy"


def test_round_trip_and_presets(saved):
    save_preset(saved, "mine", Preset(weights={"a": 1, "b": 0}, gamma=0.5))
    policy = Policy.from_pretrained(saved, dtype="float32")
    assert tokens(policy) == tokens(make_policy()) != tokens(policy, weights="mine")
    assert tokens(policy, weights="mine") == tokens(policy, weights={"b": 0, "a": 7}, gamma=0.5)
    assert tokens(policy, weights=["mine", None]) == [tokens(policy, weights="mine")[0], tokens(policy)[1]]


@pytest.mark.parametrize(
    "weights",
    [
        {"a": 1},
        {"a": 1, "b": 1, "c": 1},
        {"a": -1, "b": 2},
        {"a": math.nan, "b": 1},
        {"a": math.inf, "b": 1},
        {"a": 0, "b": 0},
        {"a": "1", "b": 1},
        {"a": 10**400, "b": 1},
        {},
        "nope",
        [0.5, 0.5],
    ],
)
def test_bad_weights_list_the_valid_names(weights):
    with pytest.raises(PrismError, match="each of: a, b"):
        tokens(make_policy(), weights=weights)


def test_other_bad_input():
    policy, baseline = make_policy(), Policy.from_model(make_model(), make_tokenizer())
    for call, message in [
        (lambda: tokens(baseline, weights={"a": 1}), "cannot be steered"),
        (lambda: tokens(policy, gamma=-1), "gamma must be"),
        (lambda: tokens(policy, temperature=-1), "temperature must be"),
        (lambda: policy.generate("hi"), "list of prompts"),
        (lambda: policy.generate([[{"role": "user"}]]), "role and content"),
        (lambda: Policy.from_base("/no/such/model", ["a"]), "cannot load model '/no/such/model'"),
        (lambda: Policy.from_pretrained("/no/such/run"), "'/no/such/run' is not a folder"),
    ]:
        with pytest.raises(PrismError, match=message):
            call()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:40])])
@pytest.mark.parametrize("name", ["prism_config.json", "prefixes.safetensors", "model.safetensors", "tokenizer.json"])
def test_a_damaged_folder_gives_a_short_error(saved, name, damage):
    damage(saved / name)
    with pytest.raises(PrismError, match=str(saved)) as caught:
        Policy.from_pretrained(saved)
    assert "\n" not in str(caught.value)


def test_a_lost_chat_template_and_a_newer_format_are_refused(saved):
    (saved / "chat_template.jinja").unlink()
    with pytest.raises(PrismError, match=r"chat_template\.jinja is missing"):
        Policy.from_pretrained(saved)
    (saved / "prism_config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(PrismError, match="upgrade prism-infer"):
        Policy.from_pretrained(saved)


def test_saving_never_overwrites_a_plain_model(base_model, tmp_path):
    with pytest.raises(PrismError, match="is not empty"):
        make_policy().save_pretrained(shutil.copytree(base_model, tmp_path / "model"))


def test_saving_over_a_policy_touches_only_its_own_files(saved, tmp_path):
    (saved / "README.md").write_text("mine")
    make_policy().save_pretrained(saved)
    (saved / "adapter_config.json").write_text("mine")
    with pytest.raises(PrismError, match=r"adapter_config\.json is no part of the policy"):
        make_policy().save_pretrained(saved)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/model.safetensors").write_text("mine")
    with pytest.raises(PrismError, match="is not empty"):
        make_policy().save_pretrained(tmp_path / "other")
    kept = (saved / "README.md", saved / "adapter_config.json", tmp_path / "other/model.safetensors")
    assert [file.read_text() for file in kept] == ["mine"] * 3


def test_a_policy_cannot_claim_a_file_outside_its_folder(saved, tmp_path):
    (tmp_path / "mine").write_text("mine")
    config = json.loads((saved / "prism_config.json").read_text())
    (saved / "prism_config.json").write_text(json.dumps(config | {"files": [*config["files"], "../mine"]}))
    with pytest.raises(PrismError, match="must lie in its folder"):
        make_policy().save_pretrained(saved)
    assert (tmp_path / "mine").exists()


def test_generation_config_changes_nothing(base_model, tmp_path):
    save_model(tmp_path)
    GenerationConfig(do_sample=True, top_k=1, temperature=0.01, repetition_penalty=1.3).save_pretrained(tmp_path)
    odd, plain = (Policy.from_base(folder, ["a"], dtype="float32") for folder in (tmp_path, base_model))
    assert (
        tokens(odd, temperature=1, seed=0) == tokens(plain, temperature=1, seed=0) != tokens(odd, temperature=1, seed=1)
    )


def test_one_opening_token_on_every_path():
    tokenizer = make_tokenizer()
    ids = encode_prompt(tokenizer, "hi")
    assert ids.count(1) == 1 and closing_length(tokenizer) == 3
    assert (
        ids == encode_prompt(tokenizer, [{"role": "user", "content": "hi"}]) == encode_text(tokenizer, "<s>u:hi</s>a:")
    )
    assert encode_prompt(make_tokenizer(None), "u:hi</s>a:") == ids


def test_the_context_limit_is_exact():
    policy = make_policy("gpt2", n_positions=16)
    assert len(policy.generate(["hi"], max_new_tokens=8, ignore_eos=True)[0].token_ids) == 8
    with pytest.raises(PrismError, match="over the limit of 16"):
        policy.generate(["hi!"], max_new_tokens=8)


def test_a_change_below_bfloat16s_step_survives_merging():
    weight = torch.full((300, 300), 1.0)
    assert torch.equal(round_unbiased(weight, torch.bfloat16).float(), weight)
    for sign in (1, -1):
        rounded = round_unbiased(sign * (weight + 1e-3), torch.bfloat16)
        assert rounded.double().mean().item() == pytest.approx(sign * 1.001, abs=5e-5)


def test_prepacked_weights_give_the_same_logits():
    model, ids = make_model("qwen2").bfloat16().requires_grad_(False), torch.arange(9)[None]
    torch.testing.assert_close(prepacked(model)(ids).logits, model(ids).logits, atol=0.1, rtol=0)
