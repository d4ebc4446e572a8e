"""What goes into the decoder and what comes out."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from prism_infer.errors import PrismError
from prism_infer.policy.config import PolicyConfig

if TYPE_CHECKING:
    from prism_infer.prompts.constraint import Constraint

DEFAULT_BATCH_SIZE = 64
MAX_TOP_LOGPROBS = 20


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, such as (run seed, step, row), unrelated to its neighbours'."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one completion is drawn. The model's own `generation_config` plays no part.

    Args:
        temperature: 0 is greedy.
        top_k: 0 is off.
        min_p: leave out tokens that are less likely than this share of the likeliest.
        presence_penalty, frequency_penalty: as at OpenAI, on the completion's own tokens.
        repetition_penalty: as in transformers and vLLM, on the prompt's tokens too.
        logit_bias: added to these tokens' logits, from −100 to 100.
        min_tokens: how many must come before one that ends the completion.
        stop: strings that end the completion and are cut from its text.
        ignore_eos: run to `max_new_tokens`, for benchmarks.
        top_logprobs: how many of the likeliest tokens to report at each position.
        explain: report each branch's log-prob of each token, at the cost of one projection per branch.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    top_logprobs: int = 0
    explain: bool = False
    # A stopped batch is known by its settings' repr, so these stay out of it.
    min_p: float = field(default=0.0, repr=False)
    presence_penalty: float = field(default=0.0, repr=False)
    frequency_penalty: float = field(default=0.0, repr=False)
    repetition_penalty: float = field(default=1.0, repr=False)
    logit_bias: Mapping[int, float] | None = field(default=None, repr=False)
    min_tokens: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        for name, valid, rule in (
            ("max_new_tokens", isinstance(self.max_new_tokens, int) and self.max_new_tokens >= 1, "1 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "finite, and 0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= 0, "a whole number, 0 or more"),
            ("stop", not isinstance(self.stop, str) and all(self.stop), "a list of non-empty strings"),
            ("top_logprobs", 0 <= self.top_logprobs <= MAX_TOP_LOGPROBS, f"from 0 to {MAX_TOP_LOGPROBS}"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            ("logit_bias", all(map(_is_bias, (self.logit_bias or {}).items())), "token ids with -100 to 100"),
            ("min_tokens", isinstance(self.min_tokens, int) and self.min_tokens >= 0, "a whole number, 0 or more"),
        ):
            if not valid:
                raise PrismError(f"{name} must be {rule}, got {getattr(self, name)!r:.80}")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-4  # dividing by less could overflow


def _is_bias(entry: tuple[int, float]) -> bool:
    return isinstance(entry[0], int) and entry[0] >= 0 and -100 <= entry[1] <= 100


def for_row(sampling: Sampling, index: int) -> Sampling:
    """The settings of the `index`th completion drawn under one seed."""
    return sampling if sampling.seed is None else replace(sampling, seed=derive_seed(sampling.seed, index))


@dataclass(frozen=True)
class Request:
    """`coefficients` has one factor per branch, or per reward of a blend, from `PolicyConfig.coefficients`.

    With `new_turn` the reply is a message of its own, which does not begin with SentencePiece's space.
    """

    prompt_ids: tuple[int, ...]
    coefficients: tuple[float, ...]
    sampling: Sampling
    new_turn: bool = False
    constraint: "Constraint | None" = None

    def cache_entries(self, config: PolicyConfig) -> int:
        """KV entries at full length: the stem once, and every later token once per lane."""
        length = len(self.prompt_ids) + len(config.inserted_ids)
        prefix = min(config.prefix_length, length)
        lanes = sum(map(bool, config.split(self.coefficients)[0]))
        return length - prefix + lanes * (prefix + self.sampling.max_new_tokens)


@dataclass(eq=False)
class Completion:
    """Grows as the engine steps. `token_ids` includes the token that stopped it; `text` does not.

    Log-probs are the mixture's at the sampling temperature (1 if greedy), before top-k and top-p.
    `branch_logprobs` maps the names of the computed branches to theirs.
    """

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    branch_logprobs: list[dict[str, float]] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "cancelled", "error"] | None = None
    error: Exception | None = None
