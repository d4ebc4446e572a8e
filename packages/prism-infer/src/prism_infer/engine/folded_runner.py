"""The fast forward passes, in which a request's lanes share one row of a `FoldedCache`.

Each step feeds the row's token once per lane, and a mask lets a lane see the stem and its own entries.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from transformers import PreTrainedModel

from prism_infer.engine.cache import FoldedCache, FoldedRow
from prism_infer.engine.runner import Runner
from prism_infer.engine.work import Row
from prism_infer.model.attention import additive_mask
from prism_infer.model.blend import scales_tensor, set_scales
from prism_infer.model.features import hidden_states
from prism_infer.model.onednn import prepacked
from prism_infer.model.packed_forward import packed_forward
from prism_infer.model.packing import Group, pack
from prism_infer.policy.weights import PolicyWeights

_MIN_WINDOW = 256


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


class FoldedRunner(Runner):
    cache: FoldedCache

    def __init__(self, policy: PolicyWeights, *, rows: int, entries: int, compile: bool) -> None:
        super().__init__(policy, policy.model if compile else prepacked(policy.model))
        self.cache = FoldedCache(self._model, rows=rows, entries=entries + len(self._offsets))  # with `_step`'s spares
        self._compiled = compile
        if compile:
            for buffer in self.cache.keys + self.cache.values:
                torch._dynamo.mark_static_address(buffer, guard=False)
            mode = "reduce-overhead" if self._model.device.type == "cuda" else None  # one CUDA graph per bucket
            self._compiled_step = torch.compile(_step, fullgraph=True, dynamic=True, mode=mode)

    def prefill(self, rows: Sequence[Row]) -> Tensor:
        """Each distinct prompt is computed once, or in a blend once for each weighting."""
        prompts = {key: i for i, key in enumerate(dict.fromkeys((row.prompt_ids, row.scales) for row in rows))}
        branches = sorted({branch for row in rows for branch in row.lanes})
        # A completion of one token feeds nothing, and reads out the prompt's last hidden state.
        groups = [Group(ids, [[0]], scales) for ids, scales in prompts]
        packing = pack(groups, self._offsets.shape[1], self._model.device)
        total = packing.stem_count + len(branches) * packing.tail_count
        hidden, computed = packed_forward(self._model, packing, self._offsets[branches], keep=total)

        width = max(len(row.lanes) for row in rows)
        cached, sources, outputs = [], [], []
        for row in rows:
            prompt, lanes = prompts[row.prompt_ids, row.scales], [branches.index(branch) for branch in row.lanes]
            stem, prefix = packing.stems[prompt], packing.prefixes[prompt]
            tails = [packing.stem_count + lane * packing.tail_count + token for token in prefix for lane in lanes]
            cached.append(FoldedRow(len(row.prompt_ids), len(stem), len(lanes)))
            sources.append([*stem, *tails])
            outputs.append([lane * len(prompts) + prompt for lane in lanes] + [0] * (width - len(lanes)))
        self.cache.add(cached, sources, computed)
        return hidden.flatten(0, 1)[torch.tensor(outputs, device=hidden.device)]

    def decode(self, rows: Sequence[Row]) -> Tensor:
        cache, device = self.cache, self._model.device
        state = [(row.completion.token_ids[-1], *cached) for row, cached in zip(rows, cache.rows, strict=True)]
        cache.grow()
        width, window = max(row.lanes for row in cache.rows), cache.window
        if self._compiled:
            capacity, _, entries, _ = cache.keys[0].shape
            state += [(0, 0, 0, 1)] * (min(capacity, _bucket(len(state))) - len(state))
            window = min(entries, max(_MIN_WINDOW, _bucket(window)))
        scales = scales_tensor([row.scales for row in rows] + [rows[0].scales] * (len(state) - len(rows)), device)
        set_scales(self._model, scales if self._compiled or any(any(row.scales) for row in rows) else None)
        arguments = (self._model, cache.keys, cache.values, torch.tensor(state, device=device), width, window)
        if not self._compiled:
            return _step(*arguments)
        # Sizes of 1, and sizes that fill a buffer, each get a graph of their own. Duck shapes would add one more
        # wherever a row count happened to equal one of the model's sizes.
        with torch._dynamo.config.patch(recompile_limit=64), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return self._compiled_step(*arguments)[: len(rows)].clone()
