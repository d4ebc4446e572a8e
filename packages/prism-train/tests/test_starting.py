"""Starting a run from an adapter, a loaded model, or another run's policy."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from blends import plain_logprobs, widen_steering
from prism_infer import Policy, PrismError, Sampling
from prism_train import TrainConfig, Trainer
from runs import DATA, SETTINGS, even, low, saved_tensors, train, trainer
from tiny import make_model, make_tokenizer, save_model

SAMPLING = Sampling(max_new_tokens=8, temperature=1, seed=0, ignore_eos=True)


def high(completion_ids, **_):
    return [1 - score for score in low(completion_ids)]


def before_any_step(run):
    run.folder.path.mkdir(exist_ok=True)
    return run.start().policy()


def replies(policy, weightings):
    decoded = policy.decode(policy.requests(["hello"] * len(weightings), SAMPLING, weights=weightings))
    return [value for reply in decoded for value in (*reply.token_ids, *reply.logprobs)]


@pytest.mark.parametrize(
    "settings", [{}, {"lora_rank": 0, "insert_prefix": True}, {"method": "blend"}, {"method": "blend", "lora_rank": 0}]
)
def test_with_a_third_reward_the_old_weightings_give_the_old_logprobs(base_model, tmp_path, settings):
    train(base_model, first := tmp_path / "first", prefix_learning_rate=0.2, **settings)
    if "method" in settings:
        widen_steering(first)
    old = [{"low": 1, "even": 0}, {"low": 0.5, "even": 0.5}, {"low": 0.2, "even": 0.8}]
    expected = replies(Policy.from_pretrained(first, dtype="float32"), old)
    three = {"rewards": {"high": high, "even": even, "low": low}, "reward_weights": {"high": 2, "even": 1, "low": 3}}
    start = before_any_step(trainer(first, tmp_path / "peek", **three, **settings))
    assert replies(start, [weights | {"high": 0} for weights in old]) == pytest.approx(expected, abs=1e-4)
    assert expected[8:16] != pytest.approx(expected[-8:], abs=0.01)  # so the weightings do differ

    straight = train(first, tmp_path / "second", beta=0.1, **three, **settings)
    train(first, tmp_path / "resumed", max_steps=2, beta=0.1, **three, **settings)
    assert train(first, tmp_path / "resumed", beta=0.1, **three, **settings) == straight
    first.rename(tmp_path / "elsewhere")
    policy = Policy.from_pretrained(tmp_path / "second")
    own = next(iter(policy.reward_adapters.layers.values())).up[:, :4] if "method" in settings else policy.offsets[0]
    assert own.any()  # the new reward learns


def fine_tuned(**options):
    model = get_peft_model(make_model(), LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def assert_is(policy, model):
    (request,) = policy.requests(["hello"], SAMPLING, weights={"low": 0.9, "even": 0.1})
    (reply,) = policy.decode([request])
    assert reply.logprobs == pytest.approx(
        plain_logprobs(model, request.prompt_ids, reply.token_ids).tolist(), abs=1e-4
    )


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head"]}])
def test_an_sft_adapter(base_model, tmp_path, options):
    model = fine_tuned(**options)
    model.peft_config["default"].base_model_name_or_path = base_model
    model.save_pretrained(tmp_path / "sft")
    make_tokenizer("{{ messages[0].content }} =>").save_pretrained(tmp_path / "sft")
    assert_is(before_any_step(trainer(tmp_path / "sft", tmp_path / "peek")), model)
    train(tmp_path / "sft", tmp_path / "run", max_steps=1, warm_start_steps=int(not options))
    assert Policy.from_pretrained(tmp_path / "run").tokenizer.chat_template.endswith("=>")


def test_an_adapter_must_fit_its_base(base_model, tmp_path):
    fine_tuned().save_pretrained(tmp_path / "sft")
    with pytest.raises(PrismError, match="does not name its base model; set base_model"):
        trainer(tmp_path / "sft", tmp_path / "run")
    with pytest.raises(PrismError, match="does not fit"):
        train(tmp_path / "sft", tmp_path / "run", base_model=save_model(tmp_path / "other", num_hidden_layers=1))
    assert len(train(tmp_path / "sft", tmp_path / "run", base_model=base_model)) == 4


@pytest.mark.parametrize("make", [make_model, fine_tuned])
def test_a_loaded_model_is_copied_and_its_run_resumes(tmp_path, make):
    def run(folder, **settings):
        config = TrainConfig(output_dir=tmp_path / folder, **SETTINGS | settings)
        return Trainer(model, {"low": low, "even": even}, DATA, config, processing_class=make_tokenizer())

    model = make()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert_is(before_any_step(run("peek")), model)
    for folder, steps in (("straight", 4), ("resumed", 2), ("resumed", 4)):
        run(folder, max_steps=steps).train()
    assert saved_tensors(tmp_path / "resumed") == saved_tensors(tmp_path / "straight")
    assert Policy.from_pretrained(tmp_path / "resumed").generate(["hi"], max_new_tokens=2)[0].token_ids
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_refused_resume_says_how_to_go_on_and_that_works(base_model, tmp_path):
    train(base_model, tmp_path / "a", max_steps=1)
    with pytest.raises(PrismError, match=f"with other settings, set model: {tmp_path}/a"):
        train(base_model, tmp_path / "a", max_completion_length=9)
    assert len(train(tmp_path / "a", tmp_path / "b", max_completion_length=9)) == 4


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"method": "gdpo"}, "would keep none"),
        ({}, {"method": "blend"}, "prism-train distill"),
        ({}, {"rewards": {"other": low}}, "would keep none"),
        ({"insert_prefix": True}, {}, "insert_prefix: True and prefix_length: 1"),
        ({}, {"warm_start_steps": 1}, "would drop"),
        ({"method": "blend"}, {"method": "blend", "blend_rank": 2}, "blend_rank: 4"),
    ],
)
def test_steering_is_never_lost_silently(base_model, tmp_path, first, second, message):
    train(base_model, tmp_path / "a", max_steps=1, **first)
    with pytest.raises(PrismError, match=message):
        train(tmp_path / "a", tmp_path / "b", **second)
