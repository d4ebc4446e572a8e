"""Tuning a policy's weights: search, confirm, draw the front, and save a preset."""

import dataclasses
import logging
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from prism_infer import Policy, Preset, PrismError, Sampling
from prism_infer.internal import Location, check_preset_target, derive_seed, locate, read_config, save_preset
from prism_rewards import Reward, RewardSpec, load_reward
from prism_train.data.prompts import Prompts
from prism_train.jobs.tuning.front import draw_front
from prism_train.jobs.tuning.goal import Goal
from prism_train.jobs.tuning.search import DEFAULT_BUDGET, MIN_BUDGET, Outcome, Roll, search
from prism_train.jobs.tuning.space import DEFAULT_MAX_STRENGTH, Space, strengths
from prism_train.rollout.trial import Decoder, try_policy
from prism_train.run.folder import EVAL_PROMPTS
from prism_train.run.saved import SavedRun


def roller(
    policy: Policy,
    rows: Sequence[Mapping[str, Any]],
    rewards: Mapping[str, Reward],
    sampling: Sampling,
    progress: bool = False,
) -> Roll:
    decoder = Decoder(policy)

    def roll(pairs: Sequence[tuple[int, Preset]], turn: int) -> np.ndarray:
        trials = try_policy(
            decoder,
            [(number, rows[number]) for number, _ in pairs],
            rewards,
            dataclasses.replace(sampling, seed=derive_seed(sampling.seed, turn)),
            weights=[preset.weights for _, preset in pairs],
            gamma=[preset.gamma for _, preset in pairs],
            strength=[preset.strength for _, preset in pairs],
            progress=progress,
        )
        return np.array([list(trial.rewards.values()) for trial in trials], dtype=float)

    return roll


def tune(
    policy: Location,
    *,
    maximize: str | None = None,
    require: Sequence[str] = (),
    name: str | None = "tuned",
    budget: int = DEFAULT_BUDGET,
    max_strength: float = DEFAULT_MAX_STRENGTH,
    dataset: Dataset | None = None,
    rewards: Mapping[str, RewardSpec] | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    plot: Location | None = None,
    progress: bool = False,
    **load_options: Any,
) -> Outcome:
    """Find the weights, γ and strength that best meet a goal, and save them as the preset `name` if they are confirmed.

    The policy's default weights are confirmed beside them, and stay unless they are beaten.

    By default the mean reward is maximised, with the run's prompts, rewards, temperature and length.
    """
    run, config = SavedRun(policy), read_config(locate(policy))
    if not config.rewards:
        raise PrismError(f"{policy} has one positive branch, so there are no weights to tune")
    if name is not None:
        check_preset_target(policy, name)
    if budget < MIN_BUDGET:
        raise PrismError(f"budget must be at least {MIN_BUDGET} rollouts, got {budget}")
    strengths(max_strength)  # refuses one that is out of range
    specs = run.rewards(trusted=load_options.get("trust_remote_code", False)) if rewards is None else rewards
    table, held_out = (run.prompts(), run.prompts(EVAL_PROMPTS)) if dataset is None else (dataset, None)
    if not specs or table is None:
        raise PrismError(f"{policy} is not in a run folder; give --dataset and each --reward name=file.py:function")
    goal = Goal(list(specs), maximize, [require] if isinstance(require, str) else require)
    sampling = run.sampling(temperature, max_new_tokens, seed)
    scorers = {reward: load_reward(spec) for reward, spec in specs.items()}
    loaded = Policy.from_pretrained(policy, **load_options)
    tables = [
        Prompts.for_policy(part, loaded, sampling.max_new_tokens).dataset
        for part in (table, held_out)
        if part is not None
    ]
    rows = [row for part in tables for row in part]
    searched, fresh = _split([repr(row["prompt"]) for row in rows], len(table), budget // 5, seed)

    outcome = search(
        Space(loaded.config, max_strength),
        goal,
        roller(loaded, rows, scorers, sampling, progress),
        searched,
        fresh,
        budget,
        seed,
    )
    if outcome.meets_goal and name is not None:
        if name in config.presets:
            logging.getLogger("prism").warning("Replacing the preset %r, which was %s", name, config.presets[name])
        save_preset(policy, name, outcome.preset)
    if plot:
        Path(plot).parent.mkdir(parents=True, exist_ok=True)
        draw_front(goal, outcome).savefig(plot)
    return outcome


def _split(prompts: Sequence[str], held_out_from: int, most: int, seed: int) -> tuple[list[int], list[int]]:
    """Rows to search on and rows to confirm on, with no prompt in both. Held-out rows are the first to confirm."""
    order = sorted(random.Random(seed).sample(range(len(prompts)), len(prompts)), key=lambda row: row < held_out_from)
    distinct = list(dict.fromkeys(prompts[row] for row in order))
    if len(distinct) < 4:
        raise PrismError(f"tuning needs at least 4 different prompts, to confirm on fresh ones; got {len(distinct)}")
    kept_back = set(distinct[: min(most, len(distinct) // 2)])
    fresh = {prompts[row]: row for row in order if prompts[row] in kept_back}
    return [row for row in order if prompts[row] not in kept_back], list(fresh.values())
