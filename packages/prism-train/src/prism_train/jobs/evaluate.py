"""Scoring runs, policies and plain models side by side, on the same prompts with the same seeds."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from prism_infer import PrismError
from prism_infer.internal import Location, Weights, check_unused, locate, read_config, write_atomically
from prism_rewards import RewardSpec, load_reward
from prism_train.data.prompts import Prompts
from prism_train.display.estimates import Estimate
from prism_train.jobs.any_model import is_policy, load_any
from prism_train.rollout.trial import Decoder, Trial, try_policy
from prism_train.run.saved import SavedRun
from prism_train.run.side_by_side import shared_prompts, shared_rewards, shared_sampling, warn_of_overlap


@dataclass(frozen=True)
class Evaluation:
    """One policy at one weighting. Intervals are over prompts; a reward that scored none of them has None.

    Args:
        gains: each reward minus that of the first evaluation in the list, prompt by prompt.
        length: of the replies, in tokens.
    """

    policy: str
    weights: Weights
    rewards: dict[str, Estimate | None]
    gains: dict[str, Estimate | None]
    length: Estimate
    trials: list[Trial] = dataclasses.field(repr=False)


def evaluate(
    policies: Location | Sequence[Location],
    *,
    weights: Weights | Sequence[Weights] = None,
    gamma: float | None = None,
    strength: float | None = None,
    dataset: Dataset | None = None,
    rewards: Mapping[str, RewardSpec] | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    samples: int = 1,
    limit: int | None = None,
    seed: int = 0,
    out: Location | None = None,
    progress: bool = False,
    **load_options: Any,
) -> list[Evaluation]:
    """Score each policy that can be steered at each of `weights`, and any other once.

    Prompts default to the runs' held-out ones, and rewards, temperature and length to those of their training.

    Args:
        samples: replies per prompt.
        limit: use a seeded sample of this many prompts.
        out: a new folder for `results.json` and `completions.jsonl`.
        load_options: for `Policy.from_pretrained`, such as `dtype` and `device`.
    """
    sources = [str(source) for source in (policies if isinstance(policies, list | tuple) else [policies])]
    if not sources or samples < 1 or (limit is not None and limit < 1):
        raise PrismError("give at least one policy, and samples and limit of 1 or more")
    if out is not None:
        check_unused(out := Path(out).expanduser())
    weightings = _weightings(
        sources, [weights] if isinstance(weights, str | Mapping | None) else weights, gamma, strength
    )
    runs = {source: SavedRun(source) for source in sources}
    table = shared_prompts(runs) if dataset is None else dataset
    specs = shared_rewards(runs, trusted=load_options.get("trust_remote_code", False)) if rewards is None else rewards
    sampling = shared_sampling(runs, temperature, max_new_tokens, seed)
    scorers = {name: load_reward(spec) for name, spec in specs.items()}

    results: list[Evaluation] = []
    for source, tried in weightings.items():
        policy = load_any(source, **load_options)
        prompts = Prompts.for_policy(table, policy, sampling.max_new_tokens)
        rows = prompts.repeated(prompts.sample(limit), samples)
        warn_of_overlap(source, runs[source], [row["prompt"] for _, row in rows[::samples]])
        decoder = Decoder(policy)
        for steering in tried:
            trials = try_policy(decoder, rows, scorers, sampling, progress=progress, **steering)
            results.append(
                summarise(source, steering.get("weights"), trials, results[0].trials if results else trials, samples)
            )
            if out is not None:
                _write(Path(out), results)
        del policy, decoder  # before the next one loads
    return results


def _weightings(
    sources: Sequence[str], weights: Sequence[Weights], gamma: float | None, strength: float | None
) -> dict[str, list[dict[str, Any]]]:
    """What each source is tried at, checked before any model loads. It is given only what it can take."""
    configs = {source: read_config(locate(source)) for source in sources if is_policy(source)}
    steered = strength is not None or any(weighting is not None for weighting in weights)
    if steered and not any(config.rewards for config in configs.values()):
        raise PrismError("none of these can be steered; leave weights and strength out")
    if gamma and not any(config.has_negative for config in configs.values()):
        raise PrismError("none of these has a negative branch; leave gamma out")
    tried: dict[str, list[dict[str, Any]]] = {source: [{}] for source in sources}
    for source, config in configs.items():
        shared = {"gamma": gamma if config.has_negative else None, "strength": strength if config.rewards else None}
        own = weights if config.rewards and weights else [None]
        tried[source] = [{"weights": weighting, **shared} for weighting in own]
        for steering in tried[source]:
            try:
                config.coefficients(**steering)
            except PrismError as error:
                raise PrismError(f"{source}: {error}") from None
    return tried


def summarise(source: str, weights: Weights, trials: list[Trial], first: list[Trial], samples: int) -> Evaluation:
    """`first` is what the gains are over. Both have `samples` trials for each of the same prompts."""

    def by_prompt(values: Sequence[float | None]) -> np.ma.MaskedArray:
        return np.ma.masked_invalid(np.array(values, dtype=float)).reshape(-1, samples).mean(1)

    def estimate(values: np.ma.MaskedArray) -> Estimate | None:
        return Estimate.of(values.compressed().tolist(), "rows") if values.count() else None

    own, other = (
        {name: by_prompt([t.rewards[name] for t in part]) for name in trials[0].rewards} for part in (trials, first)
    )
    return Evaluation(
        policy=source,
        weights=weights,
        rewards={name: estimate(values) for name, values in own.items()},
        gains={name: estimate(values - other[name]) for name, values in own.items()},
        length=Estimate.of(by_prompt([len(trial.completion.token_ids) for trial in trials]).tolist(), "rows"),
        trials=trials,
    )


def _write(folder: Path, results: Sequence[Evaluation]) -> None:
    """Add the last result's replies, and rewrite the summary."""
    folder.mkdir(parents=True, exist_ok=True)
    last = results[-1]
    with (folder / "completions.jsonl").open("a", encoding="utf-8") as file:
        for trial in last.trials:
            reply = {"completion": trial.completion.text, "finish_reason": trial.completion.finish_reason}
            line = {"policy": last.policy, "weights": last.weights, "row": trial.number, **reply}
            print(json.dumps(line | {"rewards": trial.rewards}), file=file)
    summaries = [{name: value for name, value in vars(result).items() if name != "trials"} for result in results]
    write_atomically(folder / "results.json", json.dumps(summaries, indent=2, default=dataclasses.asdict) + "\n")
