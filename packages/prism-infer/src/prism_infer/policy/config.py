"""What `prism_config.json` holds, and how named weights become one coefficient per branch."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from prism_infer.errors import PrismError

FORMAT_VERSION = 1
DEFAULT_GAMMA = 0.05  # the paper's
MAX_GAMMA = 100.0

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
    branches: tuple[Branch, ...] = Field(min_length=1)
    prefix_length: int = Field(ge=1)
    prefix_scale: float
    stop_token_ids: tuple[int, ...]
    default_weights: dict[str, float] = {}
    gamma: float = DEFAULT_GAMMA
    presets: dict[str, Preset] = {}
    files: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        positive = [branch for branch in self.branches if branch.role != "negative"]
        shared = any(branch.role == "shared" for branch in positive)
        expected = make_branches(self.rewards, shared=shared, negative=self.has_negative)
        if self.branches != expected:
            raise PrismError("branches must be one per reward or one shared, then at most one negative")
        for preset in [None, *self.presets]:
            self.coefficients(preset)
        return self

    @property
    def rewards(self) -> list[str]:
        """The rewards that can be weighted; none for a baseline."""
        return [branch.name for branch in self.branches if branch.role == "reward"]

    @property
    def has_negative(self) -> bool:
        return self.branches[-1].role == "negative"

    def coefficients(self, weights: Weights = None, gamma: float | None = None) -> tuple[float, ...]:
        """Each branch's factor in z*: α = (1 + γ)·w/Σw, then −γ. They sum to 1."""
        if weights is not None and not self.rewards:
            raise PrismError("this policy has one positive branch and cannot be steered; leave weights out")
        if gamma and not self.has_negative:
            raise PrismError("this policy has no negative branch; leave gamma out")
        default_gamma = self.gamma if self.has_negative else 0.0
        if isinstance(weights, str):
            if weights not in self.presets:
                raise PrismError(
                    f"unknown preset {weights!r}; presets: {', '.join(self.presets) or 'none'}. "
                    f"Or give a weight for each of: {', '.join(self.rewards)}"
                )
            preset = self.presets[weights]
            weights, default_gamma = preset.weights, preset.gamma
        gamma = default_gamma if gamma is None else gamma
        if not isinstance(gamma, int | float) or not 0 <= gamma <= MAX_GAMMA:
            raise PrismError(f"gamma must be a number from 0 to {MAX_GAMMA:g}, got {gamma!r}")
        chosen = self.default_weights if weights is None else weights
        shares = normalize_weights(chosen, self.rewards) if self.rewards else [1.0]
        return (*[(1 + gamma) * share for share in shares], *([-gamma] if self.has_negative else []))
