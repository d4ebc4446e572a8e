"""Where the running requests' keys and values are kept, and how many requests fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from transformers import PreTrainedModel

from prism_infer.errors import PrismError
from prism_infer.model.cohort import Cohort
from prism_infer.model.features import folds, kv_shape
from prism_infer.model.packed_forward import KeysValues
from prism_infer.policy.weights import PolicyWeights

CPU_KV_BUDGET_GB = 4.0
_ALIGNMENT = 16  # entries; attention kernels want it


class Cache(Protocol):
    """A row per running request. Runners add rows, and the scheduler drops them."""

    def keep(self, order: Sequence[int]) -> None:
        """Row i becomes what row `order[i]` was; the rest are dropped."""

    def wipe(self, rows: Sequence[int]) -> None:
        """Remove what a failure left in these rows, before they are dropped."""

    def clear(self) -> None:
        """Drop every row, and whatever a failed step left behind."""


def rows_in_budget(policy: PolicyWeights, row_entries: int, budget_gb: float | None) -> float:
    model = policy.model
    if budget_gb is None:
        budget_gb = torch.cuda.mem_get_info(model.device)[0] / 2e9 if model.device.type == "cuda" else CPU_KV_BUDGET_GB
    copies = 1 if folds(model) else len(policy.offsets)  # plain rows repeat the stem
    row_gb = 2 * math.prod(kv_shape(model)) * model.dtype.itemsize * row_entries * copies / 1e9
    if not row_gb <= budget_gb:
        raise PrismError(
            f"one request needs {row_gb:.3g} GB of KV cache, over the budget of {budget_gb:.3g} GB; "
            "allow fewer tokens or raise kv_budget_gb"
        )
    return budget_gb / row_gb


class FoldedRow(NamedTuple):
    position: int  # of the next token
    stem: int
    lanes: int

    @property
    def entries(self) -> int:
        return self.stem + (self.position - self.stem) * self.lanes


class FoldedCache:
    """One row per request, `[stem | later tokens, interleaved by lane]`, at the front of buffers that never move.

    `keys` and `values` have a buffer [rows,heads,entries,d] per layer.
    """

    def __init__(self, model: PreTrainedModel, *, rows: int, entries: int) -> None:
        layers, heads, size = kv_shape(model)
        shape = (rows, heads, _ALIGNMENT * math.ceil(entries / _ALIGNMENT), size)
        self.keys = [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in range(layers)]
        self.values = [torch.zeros_like(buffer) for buffer in self.keys]
        self.rows: list[FoldedRow] = []

    @property
    def window(self) -> int:
        """The entries of the fullest row."""
        return max(row.entries for row in self.rows)

    def add(self, rows: Sequence[FoldedRow], sources: Sequence[Sequence[int]], computed: KeysValues) -> None:
        """Append rows. Entry e of the rth is token `sources[r][e]` of `computed`."""
        copies = []
        for index, tokens in enumerate(map(torch.tensor, sources), len(self.rows)):
            copies.append(torch.stack([torch.full_like(tokens, index), torch.arange(len(tokens)), tokens]))
        row, entry, source = torch.cat(copies, 1).to(self.keys[0].device)
        for layer, (key, value) in computed.items():
            self.keys[layer][row, :, entry] = key.index_select(0, source)
            self.values[layer][row, :, entry] = value.index_select(0, source)
        self.rows += rows

    def grow(self) -> None:
        """Count one more token in every row."""
        self.rows = [FoldedRow(row.position + 1, row.stem, row.lanes) for row in self.rows]

    def keep(self, order: Sequence[int]) -> None:
        self.rows = [self.rows[old] for old in order]
        if moves := [(new, old) for new, old in enumerate(order) if new != old]:
            new, old = torch.tensor(moves, device=self.keys[0].device).T
            window = self.window
            for buffer in self.keys + self.values:
                buffer[new, :, :window] = buffer[old, :, :window]

    def wipe(self, rows: Sequence[int]) -> None:
        for buffer in self.keys + self.values:
            buffer[list(rows)] = 0  # a mask does not hide a NaN

    def clear(self) -> None:
        self.rows = []
        self.wipe(range(len(self.keys[0])))


class CohortRow(NamedTuple):
    cohort: Cohort
    places: list[int]  # each lane's in the cohort


class CohortCache:
    """For models that do not fold. A cohort sheds its dropped rows when it next runs."""

    def __init__(self) -> None:
        self.rows: list[CohortRow] = []

    def keep(self, order: Sequence[int]) -> None:
        self.rows = [self.rows[old] for old in order]

    def wipe(self, rows: Sequence[int]) -> None:
        """No later request gets a plain row's memory."""

    def clear(self) -> None:
        self.rows = []
