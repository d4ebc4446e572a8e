"""The fast layout: one cache row per completion, `[stem | later tokens, interleaved by lane]`.

A lane is a branch that the request gives a weight. Each step feeds the row's token once per lane, and a mask lets a
lane see the stem and its own entries. Rows in use are kept at the front of buffers that never move.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from transformers import PreTrainedModel

from prism_infer.engine.request import Request
from prism_infer.model.attention import additive_mask
from prism_infer.model.loading import hidden_states
from prism_infer.model.packing import Group, Packing, packed_forward

_MIN_WINDOW = 256


def kv_shape(model: PreTrainedModel) -> tuple[int, int, int]:
    """Layers, key heads and head size."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, size


@dataclass
class _StepLayout:
    keys: list[Tensor]
    values: list[Tensor]
    row_index: Tensor  # [rows,1]
    write_index: Tensor  # [rows,lanes]
    mask: Tensor  # [rows,1,query heads per key head × lanes,window]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        rows, _, folded, window = self.mask.shape
        keys, values = self.keys[layer], self.values[layer]
        keys[self.row_index, :, self.write_index] = key.transpose(1, 2)
        values[self.row_index, :, self.write_index] = value.transpose(1, 2)
        # Folding query heads into the query axis spares SDPA a copy of the cache for each of them.
        output = F.scaled_dot_product_attention(
            query.reshape(rows, -1, folded, query.shape[-1]),
            keys[:rows, :, :window],
            values[:rows, :, :window],
            self.mask,
            scale=scale,
        )
        return output.reshape(query.shape).transpose(1, 2)


def _step(
    model: PreTrainedModel, keys: list[Tensor], values: list[Tensor], state: Tensor, width: int, window: int
) -> Tensor:
    """One token for every row. `state` is [rows,4]: token, position, stem length, lanes. -> [rows,width,D]."""
    token, position, stem, lanes = state[:, :, None].unbind(1)
    lane = torch.arange(width, device=state.device)
    # A row with fewer lanes than `width` writes spare entries past its end, and overwrites them next step.
    write_index = stem + (position - stem) * lanes + lane
    entry = torch.arange(window, device=state.device)
    own = (((entry - stem) % lanes)[:, None] == lane[:, None]) & (entry <= write_index[..., None])
    visible = own | (entry < stem)[:, None]
    repeats = model.config.num_attention_heads // keys[0].shape[1]
    mask = additive_mask(visible, keys[0].dtype).repeat(1, repeats, 1)[:, None]
    layout = _StepLayout(keys, values, torch.arange(len(state), device=state.device)[:, None], write_index, mask)
    embeddings = model.get_input_embeddings()(token.expand(-1, width))
    return hidden_states(model, embeddings, position.expand(-1, width), layout)


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


class FoldedBatch:
    def __init__(self, model: PreTrainedModel, offsets: Tensor, *, rows: int, entries: int, compile: bool) -> None:
        self._model, self._offsets, self._compiled = model, offsets, compile
        layers, heads, size = kv_shape(model)
        shape = (rows, heads, -(-(entries + len(offsets)) // 16) * 16, size)
        self._keys, self._values = (
            [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in range(layers)] for _ in range(2)
        )
        self._rows: list[tuple[int, int, int]] = []  # next position, stem length, lanes
        if compile:
            for buffer in self._keys + self._values:
                torch._dynamo.mark_static_address(buffer, guard=False)
            mode = "reduce-overhead" if model.device.type == "cuda" else None  # one CUDA graph per bucket
            self._compiled_step = torch.compile(_step, fullgraph=True, dynamic=True, mode=mode)

    def admit(self, requests: Sequence[Request]) -> Tensor:
        """Append rows, prefilling each distinct prompt once. -> [rows,lanes,D]."""
        prompts = {ids: i for i, ids in enumerate(dict.fromkeys(request.prompt_ids for request in requests))}
        branches = sorted({branch for request in requests for branch in request.lanes})
        packing = Packing([Group(ids, [[0]]) for ids in prompts], self._offsets.shape[1], self._model.device)
        total = packing.stem_count + len(branches) * packing.tail_count
        hidden, kept = packed_forward(self._model, packing, self._offsets[branches], keep=total)

        width = max(len(request.lanes) for request in requests)
        copies, outputs = [], []
        for request in requests:
            prompt, lanes = prompts[request.prompt_ids], [branches.index(branch) for branch in request.lanes]
            stem, prefix = packing.stems[prompt], packing.prefixes[prompt]
            tails = [packing.stem_count + lane * packing.tail_count + token for token in prefix for lane in lanes]
            source = torch.tensor([*stem, *tails])
            copies.append(torch.stack([torch.full_like(source, len(self._rows)), torch.arange(len(source)), source]))
            outputs.append([lane * len(prompts) + prompt for lane in lanes] + [0] * (width - len(lanes)))
            self._rows.append((len(request.prompt_ids), len(stem), len(lanes)))
        row, entry, source = torch.cat(copies, 1).to(hidden.device)
        for layer, (key, value) in kept.items():
            self._keys[layer][row, :, entry] = key.index_select(0, source)
            self._values[layer][row, :, entry] = value.index_select(0, source)
        return hidden.flatten(0, 1)[torch.tensor(outputs, device=hidden.device)]

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Feed each row its token. -> [rows,lanes,D]."""
        state = [(token, *row) for token, row in zip(tokens, self._rows, strict=True)]
        self._rows = [(position + 1, stem, lanes) for position, stem, lanes in self._rows]
        width, window = max(lanes for _, _, lanes in self._rows), self._window()
        arguments = (self._model, self._keys, self._values)
        if not self._compiled:
            return _step(*arguments, torch.tensor(state, device=self._model.device), width, window)
        rows, _, entries, _ = self._keys[0].shape
        state += [(0, 0, 0, 1)] * (min(rows, _bucket(len(state))) - len(state))
        window = min(entries, max(_MIN_WINDOW, _bucket(window)))
        # Sizes of 1, and sizes that fill a buffer, each get a graph of their own. Duck shapes would add one more
        # wherever a row count happened to equal one of the model's sizes.
        with torch._dynamo.config.patch(recompile_limit=64), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            hidden = self._compiled_step(*arguments, torch.tensor(state, device=self._model.device), width, window)
        return hidden[: len(tokens)].clone()

    def keep(self, order: Sequence[int]) -> None:
        """Row i becomes what row `order[i]` was; the rest are dropped."""
        self._rows = [self._rows[old] for old in order]
        if moves := [(new, old) for new, old in enumerate(order) if new != old]:
            new, old = torch.tensor(moves, device=self._model.device).T
            window = self._window()
            for buffer in self._keys + self._values:
                buffer[new, :, :window] = buffer[old, :, :window]

    def _window(self) -> int:
        return max(stem + (position - stem) * lanes for position, stem, lanes in self._rows)
