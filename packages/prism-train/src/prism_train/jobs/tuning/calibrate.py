"""Measuring how far a policy's weights can be stretched, and saving that as its own strength."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset

from prism_infer import Policy, PrismError
from prism_infer.internal import Location, check_local, locate, read_config, save_strength
from prism_rewards import RewardSpec, load_reward
from prism_train.data.prompts import Prompts
from prism_train.display.estimates import Estimate
from prism_train.jobs.evaluate import summarise
from prism_train.jobs.tuning.search import DEFAULT_BUDGET
from prism_train.jobs.tuning.space import DEFAULT_MAX_STRENGTH, strengths
from prism_train.rollout.trial import Decoder, try_policy
from prism_train.run.folder import EVAL_PROMPTS
from prism_train.run.saved import SavedRun

MIN_PROMPTS = 4


@dataclass(frozen=True)
class End:
    """A reward with all the weight on it, at one strength. `gain` is over the default weights, prompt by prompt."""

    reward: str
    strength: float
    gain: Estimate | None
    tokens: float
    example: str

    @property
    def gains(self) -> bool:
        """Whether the gain's whole 95% interval is above 0."""
        return self.gain is not None and self.gain.above_zero


@dataclass(frozen=True)
class Calibration:
    strength: float
    tried: list[End]
    rollouts: int = 0


def calibrate(
    policy: Location,
    *,
    budget: int = DEFAULT_BUDGET,
    max_strength: float = DEFAULT_MAX_STRENGTH,
    dataset: Dataset | None = None,
    rewards: Mapping[str, RewardSpec] | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    save: bool = True,
    progress: bool = False,
    **load_options: Any,
) -> Calibration:
    """Find the largest strength at which each reward still gains from its weight, or 1, and save it in the policy.

    Prompts default to the run's held-out ones, and rewards, temperature and length to those of its training.
    """
    run, names, ladder = SavedRun(policy), read_config(locate(policy)).rewards, strengths(max_strength)
    if len(names) < 2:
        raise PrismError(f"{policy} has one positive branch, so there are no weights to stretch")
    if save:
        check_local(policy)
    table = run.prompts(EVAL_PROMPTS) if dataset is None else dataset
    if table is None or len(table) < MIN_PROMPTS:
        raise PrismError(f"calibrating needs {MIN_PROMPTS} or more held-out prompts; give --dataset or an eval_dataset")
    specs = run.rewards(trusted=load_options.get("trust_remote_code", False)) if rewards is None else rewards
    if missing := [name for name in names if name not in specs]:
        raise PrismError(f"calibrating needs every reward; give --reward {missing[0]}=file.py:function")
    most_tries = 1 + len(names) * len(ladder)
    if budget < MIN_PROMPTS * most_tries:
        raise PrismError(f"budget must be at least {MIN_PROMPTS * most_tries} rollouts, got {budget}")
    sampling = run.sampling(temperature, max_new_tokens, seed)
    scorers = {name: load_reward(specs[name]) for name in names}
    loaded = Policy.from_pretrained(policy, **load_options)
    prompts = Prompts.for_policy(table, loaded, sampling.max_new_tokens)
    numbers = prompts.sample(budget // most_tries)
    samples = budget // most_tries // len(numbers)
    rows = prompts.repeated(numbers, samples)
    decoder = Decoder(loaded)
    usual = try_policy(decoder, rows, scorers, sampling, progress=progress)

    def try_end(name: str, strength: float) -> End:
        weights = loaded.config.all_on(name)
        scorer = {name: scorers[name]}
        trials = try_policy(decoder, rows, scorer, sampling, weights=weights, strength=strength, progress=progress)
        result = summarise(str(policy), weights, trials, usual, samples)
        return End(name, strength, result.gains[name], result.length.mean, trials[0].completion.text)

    calibration = largest_strength(names, ladder, try_end)
    calibration = replace(calibration, rollouts=len(rows) * (1 + len(calibration.tried)))
    if save:
        if read_config(locate(policy)).step != loaded.config.step:
            raise PrismError(f"{policy} has trained further meanwhile, so nothing was saved; calibrate it again")
        save_strength(policy, calibration.strength)
    return calibration


def largest_strength(
    names: Sequence[str], ladder: Sequence[float], try_end: Callable[[str, float], End]
) -> Calibration:
    """Go down the ladder to the first strength at which all gain. A reward that has just failed is tried first."""
    order, tried = list(names), []
    for strength in reversed(ladder):
        for name in order:
            tried.append(try_end(name, strength))
            if not tried[-1].gains:
                order = [name, *(other for other in order if other != name)]
                break
        else:
            return Calibration(strength, tried)
    return Calibration(1.0, tried)
