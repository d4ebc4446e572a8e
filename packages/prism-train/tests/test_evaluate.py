import json
from statistics import fmean, stdev

import pytest
from datasets import Dataset

from prism_infer import Policy, PrismError, Sampling
from prism_rewards import tool_length
from prism_train import evaluate
from prism_train.cli import main
from prism_train.rollout.trial import Decoder, try_policy
from runs import DATA, even, low, train
from tiny import make_policy

HELD_OUT = Dataset.from_dict({"prompt": ["f", "gg", "hhh", "ii i"]})


@pytest.fixture(scope="module")
def runs(base_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    shared = {"eval_dataset": HELD_OUT, "temperature": 0.7, "max_steps": 2}
    train(base_model, folder / "prism", prefix_learning_rate=0.5, **shared)
    train(base_model, folder / "gdpo", method="gdpo", rewards={"low": low}, **shared)
    train(base_model, folder / "hot", **shared | {"temperature": 1.5})
    train(base_model, folder / "other prompts", **shared | {"eval_dataset": HELD_OUT.select([0])})
    train(base_model, folder / "other reward", rewards={"low": even}, **shared)
    train(base_model, folder / "none held out", max_steps=1)
    return folder


def test_the_defaults_are_the_runs_held_out_prompts_rewards_and_sampling(runs):
    (result,) = evaluate(runs / "prism", dtype="float32")
    policy = Policy.from_pretrained(runs / "prism", dtype="float32")
    replies = policy.generate(list(HELD_OUT["prompt"]), temperature=0.7, max_new_tokens=6, seed=0)
    ids = [reply.token_ids for reply in replies]
    assert [trial.completion.token_ids for trial in result.trials] == ids
    assert (result.rewards["low"].mean, result.rewards["even"].mean) == pytest.approx(
        (fmean(low(ids)), fmean(even(ids)))
    )
    assert result.rewards["low"].half_width == pytest.approx(3.1824 * stdev(low(ids)) / 2, abs=1e-4)


def test_runs_weightings_and_a_plain_model_side_by_side(base_model, runs, tmp_path, capsys):
    sources, ends = [base_model, f"{runs}/prism", f"{runs}/gdpo"], [{"low": 1, "even": 0}, {"low": 0, "even": 1}]
    flags = ["--weights", "low=1,even=0", "--weights", "low=0,even=1", "--samples", "3", "--out", str(tmp_path)]
    main(["eval", *sources, *flags])
    results = json.loads((tmp_path / "results.json").read_text())
    assert [(row["policy"], row["weights"]) for row in results] == [
        (base_model, None),
        *((sources[1], weights) for weights in ends),
        (sources[2], None),
    ]
    means = [row["rewards"]["even"]["mean"] for row in results]
    assert [row["gains"]["even"]["mean"] for row in results] == pytest.approx([mean - means[0] for mean in means])
    assert means[1] != means[2] and {row["length"]["count"] for row in results} == {4}
    replies = [json.loads(line) for line in (tmp_path / "completions.jsonl").open()]
    assert len(replies) == 4 * 4 * 3 and fmean(row["rewards"]["even"] for row in replies[-12:]) == pytest.approx(
        means[3]
    )
    printed = capsys.readouterr().out
    assert f"{means[3]:.3f}" in printed and "prompt by prompt" in printed
    with pytest.raises(SystemExit, match="not empty"):
        main(["eval", *sources, *flags])


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["none held out"], {}, "no held-out prompts; give --dataset"),
        (["prism", "hot"], {}, "differ in temperature or length"),
        (["prism", "other prompts"], {}, "differ in their held-out prompts"),
        (["prism", "other reward"], {}, "differ in the reward 'low'"),
        (["gdpo"], {"weights": "mine"}, "none of these can be steered"),
        (["gdpo", "prism"], {"weights": "mine"}, "prism: unknown preset 'mine'"),
        (["prism"], {"samples": 0}, "1 or more"),
    ],
)
def test_an_unfair_or_impossible_comparison_is_refused(runs, names, options, message):
    with pytest.raises(PrismError, match=message):
        evaluate([runs / name for name in names], **options)


def test_own_prompts_and_rewards_with_gaps(runs, caplog):
    rewards = {"some": lambda prompts, **_: [len(p) if len(p) > 2 else None for p in prompts]}
    rewards["none"] = lambda prompts, **_: [None] * len(prompts)
    first, second = evaluate([runs / "prism", runs / "hot"], dataset=DATA, rewards=rewards, temperature=0, samples=2)
    assert (first.rewards["some"].mean, first.rewards["some"].count, second.gains["some"].mean) == (3.5, 2, 0)
    assert first.rewards["none"] is None and "trained on 5 of these 5 prompts" in caplog.text


def test_a_run_that_names_a_built_in_reward_by_its_former_module_still_opens(base_model, tmp_path):
    train(base_model, tmp_path, rewards={"low": low, "long": tool_length}, eval_dataset=HELD_OUT, max_steps=1)
    record = (tmp_path / "run.json").read_text()
    assert '"tool_length"' in record
    (tmp_path / "run.json").write_text(record.replace('"tool_length"', '"prism_rewards.tools:tool_length"'))
    assert evaluate(tmp_path / "policy", limit=2)[0].rewards["long"].count == 2


def test_trials_of_one_decoder_compute_a_prompts_stem_once():
    decoder, rows = Decoder(make_policy(), max_batch_size=2), {n: {"prompt": f"{n}" + "x" * 90} for n in range(9)}
    first = try_policy(decoder, rows, {}, Sampling(max_new_tokens=1), weights={"a": 1, "b": 0})
    counts = []
    decoder.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: counts.append(len(out)))
    try_policy(decoder, rows, {}, Sampling(max_new_tokens=1), weights={"a": 1, "b": 1})
    assert len(first[0].prompt_ids) > 90 and sum(counts) == 9 * 3 * 3  # each one's prefix, in three lanes
