import asyncio
import math
import signal
import time

import numpy as np
import pytest

from prism_rewards import RewardError, bounds_of, from_verl, load_reward, score

ROWS = [{"prompt": "p", "ground_truth": "a"}, {"prompt": [{"role": "user", "content": "q"}], "ground_truth": "b"}]


def run(reward, timeout_s=30):
    return score({"mine": reward}, ROWS, ["a", "c"], [[1], [2, 3]], row_numbers=[7, 9], timeout_s=timeout_s)


def test_called_as_trl_calls():
    def reward(prompts, completions, completion_ids, ground_truth, trainer_state, log_metric, log_extra):
        assert completions == ["a", [{"role": "assistant", "content": "c"}]]
        assert (prompts[0], completion_ids, ground_truth, trainer_state.global_step) == (
            "p",
            [[1], [2, 3]],
            ["a", "b"],
            0,
        )
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM) or signal.SIG_DFL)  # main thread only
        log_metric("m", 2)
        log_extra("e", ["x", "y"])
        return np.array([1, math.nan])

    scores = run(reward)
    assert (scores.values, scores.metrics, scores.extras) == ({"mine": [1, None]}, {"m": [2]}, {"e": ["x", "y"]})


def test_async_rewards_keep_one_event_loop():
    loops = set()

    async def reward(**_):
        loops.add(asyncio.get_running_loop())
        return [True, None]

    assert run(reward).values == run(reward).values == {"mine": [1, None]}
    assert len(loops) == 1


def raises(ground_truth, **_):
    return [1 / (gold == "a") for gold in ground_truth]


def hangs(ground_truth, **_):
    while "b" in ground_truth:
        try:  # noqa: SIM105
            time.sleep(100)
        except Exception:
            pass
    return [0]


async def hangs_async(ground_truth, **_):
    await asyncio.sleep(100 * ("b" in ground_truth))
    return [0]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (raises, "failed on row 9: ZeroDivisionError.*test_scoring.py"),
        (hangs, "failed on row 9: no answer within"),
        (hangs_async, "failed on row 9: no answer within"),
        (lambda answer, **_: [], "missing 1 required .* 'answer'"),
        (lambda **_: [0, "1"], "returned '1' on row 9"),
        (lambda **_: [math.inf, 0], "returned inf on row 7"),
        (lambda **_: [0, [1]], r"returned \[1\] on row 9"),
        (lambda **_: [0], "on rows 7, 9; it must return a list of 2"),
        (lambda **_: None, "returned None on rows 7, 9"),
    ],
)
def test_a_failure_names_the_reward_and_the_row(reward, message):
    with pytest.raises(RewardError, match=f"reward 'mine' .*{message}"):
        run(reward, timeout_s=1)


def test_verl_functions():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        return {"score": (solution_str == ground_truth) + bonus, "length": len(solution_str) * len(extra_info)}

    async def later(solution_str, **_):
        return ord(solution_str)

    assert run(from_verl(compute_score, bonus=1)).values["mine"] == [2, 1]
    assert run(load_reward({"use": compute_score, "key": "length"})).values["mine"] == [1, 1]
    assert run(load_reward(later)).values["mine"] == [97, 99]


def test_a_verl_scorer_gets_only_what_it_takes_and_its_keys_share_a_call():
    calls = []

    def bare(solution_str, ground_truth, strict=True):
        calls.append(solution_str)
        return {"score": len(calls), "right": solution_str == ground_truth}

    rewards = {key: from_verl(bare, key=key) for key in ("score", "right")}
    first, second = (score(rewards, ROWS, ["a", "c"], [[1], [2]], row_numbers=[0, 1]).values for _ in range(2))
    assert first == {"score": [1, 2], "right": [1, 0]} and second["score"] == [3, 4] and len(calls) == 4
    with pytest.raises(RewardError, match="returned no 'acc'; set key to one of score, right"):
        run(from_verl(bare, key="acc"))


def test_a_factory_is_called_with_the_arguments():
    def scaled(unit):
        return lambda completion_ids, **_: [unit * len(ids) for ids in completion_ids]

    assert run(load_reward({"use": scaled, "unit": 3})).values["mine"] == [3, 6]
    with pytest.raises(RewardError, match="called to make the reward: missing a required argument: 'unit'"):
        load_reward(scaled)


def test_references(tmp_path):
    (tmp_path / "my rewards.py").write_text(
        "\ufeffdef size(completion_ids, unit=1, **_):\r\n  return [unit * len(i) for i in completion_ids]"
    )
    reward = load_reward({"use": f"{tmp_path}/my rewards.py:size", "unit": 2, "bounds": [0, 9]})
    assert (run(reward).values["mine"], bounds_of(reward)) == ([2, 4], (0, 9))
    assert bounds_of(load_reward({"use": "tool_length", "max_words": 4})) == (0, 1)
    for spec, message in [
        (f"{tmp_path}/my rewards.py:nope", "no function 'nope'"),
        ("absent.py:size", "cannot import absent.py"),
        ("tool_fromat", "one of choice_correctness"),
        ({"use": "tool_length", "words": 4}, "unknown option 'words'"),
        ({"use": "tool_length", "bounds": [1, 0]}, "low < high"),
    ]:
        with pytest.raises(RewardError, match=message):
            load_reward(spec)


def test_what_a_reward_edits_reaches_no_other_reward_or_row():
    def edits(prompts, completions, extra, **_):
        for prompt, completion, fields in zip(prompts, completions, extra, strict=True):
            prompt += completion
            completion[0]["content"] = fields.pop("a")
        return list(map(len, prompts))

    row = {"prompt": [{"role": "user", "content": "q"}], "extra": {"a": ""}}
    rewards = {"edits": edits, "length": lambda completions, **_: [len(c[0]["content"]) for c in completions]}
    scores = score(rewards, [row, row], ["abc", "de"], [[1], [1]], row_numbers=[0, 0])
    assert scores.values == {"edits": [2, 2], "length": [3, 2]} and row["extra"] == {"a": ""}


@pytest.mark.parametrize("failures", [1, 2])
def test_a_reward_that_fails_and_then_works_costs_a_retry(failures, caplog):
    calls = []

    def flaky(completions, log_metric, **_):
        calls.append(len(completions))
        log_metric("size", len(completions))
        if len(calls) <= failures:
            raise ConnectionError("503")
        return [len(completions)] * len(completions)

    scores = score({"a": flaky}, [{"prompt": "q"}] * 2, ["x", "y"], [[1], [1]], row_numbers=[0, 1])
    assert (scores.values, scores.metrics) == ({"a": [2, 2]}, {"size": [2]}) and "ConnectionError: 503" in caplog.text
