"""A data set checked and encoded before training, and the order in which steps read it."""

import hashlib
import json
import logging
import random
from array import array
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Self

from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from prism_infer import Policy, PrismError
from prism_infer.internal import Tools, context_length, encode_prompt, starts_turn
from prism_train.data.exact import exactly, table_of

logger = logging.getLogger("prism")


def prompt_limit(model: PreTrainedConfig, new_tokens: int, most: int | None = None) -> int | None:
    """The longest prompt that leaves room for `new_tokens` in the model's context, and is no longer than `most`."""
    context = context_length(model)
    if context is None:
        return most
    if new_tokens >= context:
        raise PrismError(
            f"replies of {new_tokens} tokens leave no room for a prompt in this model's {context}; ask for shorter ones"
        )
    return min(context - new_tokens, most or context)


def _as_json(value: Any) -> str:
    """For values such as dates, which parquet has. An image's repr would hold its address."""
    return repr(value) if isinstance(value, bytes | date | time | timedelta | Decimal) else type(value).__name__


def row_bytes(row: Mapping[str, Any]) -> bytes:
    """What a fingerprint of the data reads of a row."""
    return json.dumps(row, sort_keys=True, default=_as_json).encode()


class Prompts:
    """`numbers` are the usable rows, counted from 0 in the data set as it was given."""

    def __init__(
        self,
        dataset: Dataset,
        tokenizer: PreTrainedTokenizerBase,
        *,
        max_length: int | None,
        drop_overlong: bool,
        tools_column: str | None = None,
        tools: Tools = None,
        raw: bool | None = None,
        today: datetime | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise PrismError(f"the data must be a datasets.Dataset (one split), got {type(dataset).__name__}")
        if not len(dataset):
            raise PrismError("the data set is empty")
        if dataset.format["type"] == "custom":
            dataset = table_of(list(dataset))  # with its transform applied
        if "prompt" not in dataset.column_names:
            raise PrismError(f"the data set has no column 'prompt', only {dataset.column_names}; rename one")
        self.dataset = exactly(dataset)
        self._continued: set[int] = set()
        self._ids: dict[int, array[int]] = {}
        overlong: dict[int, int] = {}
        digest, token_digest = hashlib.sha256(), hashlib.sha256()
        for number, row in enumerate(self.dataset):
            digest.update(row_bytes(row))
            if not row["prompt"] or (isinstance(row["prompt"], str) and row["prompt"].isspace()):
                raise PrismError(f"row {number} (counting from 0) has an empty prompt; fill or remove it")
            try:
                own = {"tools": row.get(tools_column) or tools, "arguments": row.get("chat_template_kwargs")}
                ids = encode_prompt(tokenizer, row["prompt"], **own, raw=raw, today=today)
            except PrismError as error:
                hint = ", and set tools_column: null" if "ignores tools" in str(error) else ""
                raise PrismError(f"row {number}: {error}{hint}") from None
            if not starts_turn(tokenizer, row["prompt"], raw):
                self._continued.add(number)
            if max_length is not None and len(ids) > max_length:
                overlong[number] = len(ids)
            else:
                self._ids[number] = array("i", ids)
                token_digest.update(self._ids[number])
        if overlong:
            first = next(iter(overlong))
            problem = (
                f"{len(overlong)} of {len(dataset)} prompts are over the limit of {max_length} tokens "
                f"(row {first} has {overlong[first]})"
            )
            if not drop_overlong or not self._ids:
                raise PrismError(
                    f"{problem}; raise max_prompt_length, lower max_completion_length, or set overlong_prompts: drop"
                )
            logger.warning("%s and were dropped", problem)
        self.numbers, self.longest = list(self._ids), max(map(len, self._ids.values()))
        self.fingerprint, self.token_fingerprint = digest.hexdigest()[:16], token_digest.hexdigest()[:16]
        self._shuffled: tuple[tuple[int, int] | None, list[int]] = (None, [])

    @classmethod
    def for_policy(
        cls, dataset: Dataset, policy: Policy, new_tokens: int, *, most: int | None = None, drop_overlong: bool = False
    ) -> Self:
        longest = prompt_limit(policy.model.config, new_tokens + len(policy.config.inserted_ids), most)
        config = policy.config
        prompting: dict[str, Any] = {
            "tools_column": config.tools_column,
            "tools": config.tools,
            "raw": config.raw_prompts,
        }
        return cls(dataset, policy.tokenizer, max_length=longest, drop_overlong=drop_overlong, **prompting)

    def sample(self, count: int | None) -> list[int]:
        """That many of the usable rows, always the same ones, or all of them."""
        return sorted(random.Random(0).sample(self.numbers, min(count or len(self.numbers), len(self.numbers))))

    def repeated(self, numbers: Sequence[int], times: int) -> list[tuple[int, dict[str, Any]]]:
        """Those rows with their numbers, each `times` in a row."""
        return [pair for number in numbers for pair in [(number, self.row(number))] * times]

    def shared_with(self, other: "Prompts") -> int:
        """How many of the other's prompts are among these."""
        own = {hash(ids.tobytes()) for ids in self._ids.values()}
        return sum(hash(ids.tobytes()) in own for ids in other._ids.values())

    def starts_turn(self, number: int) -> bool:
        return number not in self._continued

    def ids(self, number: int) -> tuple[int, ...]:
        return tuple(self._ids[number])

    def row(self, number: int) -> dict[str, Any]:
        return dict(self.dataset[number])

    def for_step(self, step: int, count: int, seed: int) -> list[int]:
        """A pure function of the step, so that a resumed run has no position to restore."""
        chosen = []
        for position in range((step - 1) * count, step * count):
            epoch, index = divmod(position, len(self.numbers))
            if self._shuffled[0] != (seed, epoch):
                self._shuffled = (seed, epoch), random.Random(f"{seed}/{epoch}").sample(self.numbers, len(self.numbers))
            chosen.append(self._shuffled[1][index])
        return chosen
