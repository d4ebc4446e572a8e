"""What `prism_config.json` holds, and how named weights become one coefficient per branch."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import PurePath
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from prism_infer.errors import PrismError

FORMAT_VERSION = 4
DEFAULT_GAMMA = 0.05  # the paper's
MAX_GAMMA = 100.0
MAX_STRENGTH = 100.0

_NUMBER = int | float | Real  # Real admits numpy's scalars

Weights = Mapping[str, float] | str | None


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Branch(_Frozen):
    """A "reward" branch is named after its reward; a "shared" one stands for all rewards."""

    name: str
    role: Literal["reward", "shared", "negative"]


class Preset(_Frozen):
    weights: dict[str, float]
    gamma: float
    strength: float = 1.0
    confirmed_at_step: int | None = None  # the `step` of the policy on which `tune` measured it


def make_branches(rewards: Sequence[str], *, shared: bool = False, negative: bool = True) -> tuple[Branch, ...]:
    """Positive branches in the rewards' order, then the negative one."""
    if isinstance(rewards, str) or len(set(rewards)) != len(rewards) or not (rewards or shared):
        raise PrismError(f"rewards must be a list of distinct names, got {rewards!r}")
    for name in rewards:
        if not name or name != name.strip() or name == "negative" or set(name) & set(",=<>"):
            raise PrismError(
                f"cannot name a reward {name!r}: use no , = < > or outer spaces, and not 'negative' (a branch's name)"
            )
    positive = [Branch(name="shared", role="shared")] if shared else [Branch(name=n, role="reward") for n in rewards]
    return (*positive, *([Branch(name="negative", role="negative")] if negative else []))


def normalize_weights(weights: Mapping[str, float], names: Sequence[str]) -> list[float]:
    """The weights in the order of `names`, summing to 1. Every name must be given."""
    valid = f"give a weight for each of: {', '.join(names)}"
    if not isinstance(weights, Mapping):
        raise PrismError(f"weights must map reward names to numbers, got {weights!r}; {valid}")
    if unknown := [name for name in weights if name not in names]:
        raise PrismError(f"unknown reward {unknown[0]!r} in weights; {valid}")
    if missing := [name for name in names if name not in weights]:
        raise PrismError(f"weights leave out {missing[0]!r}; {valid}")
    for name, value in weights.items():
        if isinstance(value, bool) or not isinstance(value, _NUMBER) or not 0 <= value <= sys.float_info.max:
            raise PrismError(f"weight {name}={value!r:.40} must be a finite number, 0 or more; {valid}")
    largest = max(weights.values())
    if largest == 0:
        raise PrismError(f"weights are all zero; {valid}")
    scaled = [float(weights[name] / largest) for name in names]
    return [value / sum(scaled) for value in scaled]


def parse_weights(text: str | None) -> Weights:
    """Read a command line's `a=0.7,b=0.3`. Text without `=` names a preset."""
    if text is None or "=" not in text:
        return text
    weights: dict[str, float] = {}
    for item in text.split(","):
        name, _, value = (part.strip() for part in item.partition("="))
        if name in weights:
            raise PrismError(f"weights give {name!r} twice")
        try:
            weights[name] = float(value)
        except ValueError:
            raise PrismError(f"cannot read {item!r} in weights; write them as name=0.7,other=0.3") from None
    return weights


class PolicyConfig(_Frozen):
    format_version: int = FORMAT_VERSION
    base_model: str
    base_revision: str | None = None
    base_fingerprint: str | None = None  # of a local model's weights
    text_only_base: bool = False  # the adapter fits the language part of a multimodal model, loaded alone
    step: int | None = None  # of the run that trained it
    dtype: Literal["float32", "bfloat16"] | None = None  # in which that run computed
    tools_column: str | None = "tools"  # where a data set's rows have the tools for their prompt
    tools: list[dict[str, Any]] | None = None  # for a prompt that brings none
    raw_prompts: bool | None = None  # whether a string is raw text, and not a user's message
    branches: tuple[Branch, ...] = Field(min_length=1)
    blended: tuple[str, ...] = ()  # the rewards that have an adapter, if it is a blend policy
    always_on: dict[str, float] = {}  # rewards that take no weight, and their fixed shares of the whole
    prefix_length: int = Field(ge=1)
    prefix_scale: float
    inserted_ids: tuple[int, ...] = ()  # follow every prompt and carry the offsets; without them its last tokens do
    stop_token_ids: tuple[int, ...]
    default_weights: dict[str, float] = {}
    gamma: float = DEFAULT_GAMMA
    strength: float = 1.0
    presets: dict[str, Preset] = {}
    files: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        positive = [branch for branch in self.branches if branch.role != "negative"]
        shared = any(branch.role == "shared" for branch in positive)
        expected = make_branches(
            [branch.name for branch in positive if branch.role == "reward"], shared=shared, negative=self.has_negative
        )
        if self.branches != expected:
            raise PrismError("branches must be one per reward or one shared, then at most one negative")
        if self.blended and (len(self.branches) > 1 or not shared or not make_branches(self.blended)):
            raise PrismError("a blend policy must have one shared branch")
        if sum(self.always_on.values()) >= 1 or min(self.always_on.values(), default=1) <= 0:
            raise PrismError("the shares in always_on must be above 0, and sum to less than 1")
        if outside := [name for name in self.files if PurePath(name).is_absolute() or ".." in PurePath(name).parts]:
            raise PrismError(f"a policy's files must lie in its folder, and {outside[0]!r} does not")
        if len(self.inserted_ids) not in (0, self.prefix_length):
            raise PrismError("inserted_ids must be empty or as long as the prefix")
        for preset in [None, *self.presets]:
            self.coefficients(preset)
        return self

    @property
    def rewards(self) -> list[str]:
        """The rewards that can be weighted; none for a baseline."""
        branched = [branch.name for branch in self.branches if branch.role == "reward"]
        return [name for name in self.blended or branched if name not in self.always_on]

    @property
    def default_shares(self) -> dict[str, float]:
        """The default weights, in the order of `rewards` and summing to 1."""
        return dict(zip(self.rewards, normalize_weights(self.default_weights, self.rewards), strict=True))

    @property
    def mixed(self) -> list[str]:
        """What the coefficients are of: a blend's rewards, or the branches."""
        return list(self.blended) or [branch.name for branch in self.branches]

    @property
    def has_negative(self) -> bool:
        return self.branches[-1].role == "negative"

    def all_on(self, reward: str) -> dict[str, float]:
        """The weights at that reward's own end."""
        return {name: float(name == reward) for name in self.rewards}

    def coefficients(
        self, weights: Weights = None, gamma: float | None = None, strength: float | None = None
    ) -> tuple[float, ...]:
        """Each branch's factor in z*: α = (1 + γ)·`stretched` weights, then −γ. They sum to 1.

        For a blend policy they are the stretched weights themselves.
        γ and the strength default to the preset's, if `weights` names one, and otherwise to the policy's.
        """
        if not self.rewards and (weights is not None or strength not in (None, 1)):
            raise PrismError(
                "this policy has one positive branch and cannot be steered; leave weights and strength out"
            )
        if gamma and not self.has_negative:
            raise PrismError("this policy has no negative branch; leave gamma out")
        chosen, gamma, strength = self.steering(weights, gamma, strength)
        shares = self.stretched(chosen, strength) if self.rewards else [1.0]
        if self.always_on and self.rewards and not self.blended:  # those branches take their shares first
            left = 1 - sum(self.always_on.values())
            named = {name: left * share for name, share in zip(self.rewards, shares, strict=True)} | self.always_on
            shares = [named[branch.name] for branch in self.branches if branch.role == "reward"]
        return (*[(1 + gamma) * share for share in shares], *([-gamma] if self.has_negative else []))

    def steering(
        self, weights: Weights, gamma: float | None, strength: float | None
    ) -> tuple[Mapping[str, float], float, float]:
        """The three with their defaults filled in."""
        defaults = self._preset(weights if isinstance(weights, str) else None)
        return (
            defaults.weights if isinstance(weights, str | None) else weights,
            _in_range("gamma", defaults.gamma if gamma is None else gamma, MAX_GAMMA),
            _in_range("strength", defaults.strength if strength is None else strength, MAX_STRENGTH),
        )

    def split(self, coefficients: Sequence[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """As the model takes them: each branch's factor, and the scale w − w⁰ of each reward's adapter."""
        if not self.blended:
            return tuple(coefficients), ()
        defaults = self.default_shares.values()
        return (1.0,), tuple(share - default for share, default in zip(coefficients, defaults, strict=True))

    def stretched(self, weights: Mapping[str, float], strength: float) -> list[float]:
        """w⁰ + strength·(w − w⁰), with w⁰ the default weights and each summing to 1 (ours). Some may be negative."""
        if isinstance(weights, Mapping) and (fixed := [name for name in weights if name in self.always_on]):
            raise PrismError(
                f"{fixed[0]!r} is always on and takes no weight; give a weight for each of: {', '.join(self.rewards)}"
            )
        shares, defaults = (normalize_weights(given, self.rewards) for given in (weights, self.default_weights))
        # Written from w, so that a strength of 1 gives it exactly, and a branch of weight 0 is still skipped.
        return [share + (strength - 1) * (share - default) for share, default in zip(shares, defaults, strict=True)]

    def _preset(self, name: str | None) -> Preset:
        """The named one, or the policy's own settings."""
        if name is None:
            gamma = self.gamma if self.has_negative else 0.0
            return Preset(weights=self.default_weights, gamma=gamma, strength=self.strength)
        if name not in self.presets:
            raise PrismError(
                f"unknown preset {name!r}; presets: {', '.join(self.presets) or 'none'}. "
                f"Or give a weight for each of: {', '.join(self.rewards)}"
            )
        return self.presets[name]


def _in_range(name: str, value: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, _NUMBER) or not 0 <= value <= most:
        raise PrismError(f"{name} must be a number from 0 to {most:g}, got {value!r:.40}")
    return float(value)
