"""The fast forward passes, in which any rows and all their lanes are one flat run of tokens against a paged pool."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism_infer.engine.blocks import BLOCK, PoolSize
from prism_infer.engine.graphs import Capture, Graphs, Inputs, padded_size
from prism_infer.engine.paged_cache import PagedCache
from prism_infer.engine.ragged import Ragged, flatten
from prism_infer.engine.runner import PolicyRunner
from prism_infer.engine.torch_attention import TorchAttention
from prism_infer.engine.work import Work
from prism_infer.model.attention import Scoring
from prism_infer.model.bodies import Body, LeanBody, ModuleBody
from prism_infer.model.features import HeadForm, head_form, kv_shape
from prism_infer.model.products import product
from prism_infer.policy.weights import PolicyWeights

PASS_TOKENS = {"cpu": 512, "gpu": 2048}  # of prompts; enough for full speed

Attention = Callable[[Tensor, Tensor, Scoring], Tensor]


class Shortcuts(NamedTuple):
    """Each makes a pass faster and must not change its result. With none, it is the reference."""

    lean: bool = False
    kernel: bool = False
    graphs: Callable[[], Capture] | None = None  # they need the kernel


@dataclass(frozen=True)
class _PoolLayout:
    layers: tuple[Tensor, ...]
    slots: Tensor
    attention: Attention

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.layers[layer].index_copy_(0, self.slots, torch.stack([key, value], 1))
        return self.attention(query, self.layers[layer], scoring)


class _Passes:
    """The model and its pool. Graphs that referred to the runner would make a cycle, which would hold that memory."""

    def __init__(self, policy: PolicyWeights, body: Body, blocks: int) -> None:
        model, (layers, heads, size) = policy.model, kv_shape(policy.model)
        self.pool = torch.empty(layers, blocks * BLOCK, 2, heads, size, dtype=model.dtype, device=model.device)
        self.body, self._layers, self._embed = body, self.pool.unbind(), model.get_input_embeddings()

    def run(self, tokens: Tensor, scales: Tensor | None, attention: Attention, shifts: Tensor | None) -> Tensor:
        ids, positions, _, slots, shift = tokens
        embeddings = self._embed(ids)
        if shifts is not None:
            embeddings = (embeddings + shifts[shift]).to(embeddings.dtype)
        return self.body(embeddings, positions, scales, _PoolLayout(self._layers, slots, attention))

    def run_kernel(self, inputs: Inputs, shifts: Tensor | None = None) -> Tensor:
        from prism_infer.engine.kernels import KernelAttention

        _, positions, lanes, _, _ = inputs.tokens
        attention = KernelAttention(inputs.tiles, inputs.table, positions, lanes)
        return self.run(inputs.tokens, inputs.scales, attention, shifts)


class PagedRunner(PolicyRunner):
    cache: PagedCache

    def __init__(self, policy: PolicyWeights, shortcuts: Shortcuts, size: PoolSize) -> None:
        super().__init__(policy)
        self._shortcuts, self._device, self._size = shortcuts, policy.model.device, size
        self._passes = _Passes(policy, self._body_of(policy), self._size.blocks)
        self._group = policy.model.config.get_text_config().num_attention_heads // kv_shape(policy.model)[1]
        self._graphs = None
        if shortcuts.graphs:
            table = torch.zeros(size.rows * size.row_blocks, dtype=torch.long, device=self._device)
            self._graphs = Graphs(self._passes.run_kernel, shortcuts.graphs(), table, len(self._config.blended))
        self._take_ends(policy)
        self.clear()

    def refresh(self, policy: PolicyWeights) -> None:
        body = self._body_of(policy)
        if self._graphs:  # they read the tensors that they were captured with
            for target, source in zip(self._passes.body.adapter_tensors, body.adapter_tensors, strict=True):
                target.copy_(source)
        else:
            self._passes.body = body
        self._take_ends(policy)

    def clear(self) -> None:
        pass_tokens = PASS_TOKENS["cpu" if self._device.type == "cpu" else "gpu"]
        self.cache = PagedCache(self._size.blocks, self._config.prefix_length, pass_tokens)

    def warm_up(self) -> None:
        if self._graphs:
            with torch.cuda.device_of(self._passes.pool):
                for tokens in range(self._size.rows * len(self._config.branches), 0, -1):  # the largest makes the room
                    self._graphs.prepare(padded_size(tokens))

    def features(self, work: Work) -> Tensor:
        ragged, pool = flatten(work, self.cache.leases, self._config.prefix_length), self._passes.pool
        with torch.cuda.device_of(pool):
            hidden = self._hidden(ragged, work.is_prefill)
        if work.is_prefill:
            hidden = hidden[ragged.readout]
            if ragged.copies.size:
                source, target = self._on_device(ragged.copies)
                pool[:, target] = pool[:, source]
        return self._logits(hidden) if self._form.cap else hidden

    def project(self, features: Tensor) -> Tensor:
        return features if self._form.cap else self._logits(features)

    def _hidden(self, ragged: Ragged, is_prefill: bool) -> Tensor:
        shifts, tiles = self._shifts if is_prefill else None, None
        if self._shortcuts.kernel:
            from prism_infer.engine.kernels import tiles_of

            tiles = tiles_of(ragged.spans, self._group)
            if self._graphs and not is_prefill:
                return self._graphs(ragged, tiles)
        tokens = self._on_device(ragged.tokens)
        scales = self._on_device(ragged.scales) if ragged.scales is not None and ragged.scales.any() else None
        if tiles is None:
            return self._passes.run(tokens, scales, TorchAttention(ragged), shifts)
        inputs = Inputs(tokens, self._on_device(tiles), self._on_device(ragged.table), scales)
        return self._passes.run_kernel(inputs, shifts)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._form.logits(self._head(hidden.to(self._head_dtype)))

    def _body_of(self, policy: PolicyWeights) -> Body:
        return (LeanBody if self._shortcuts.lean else ModuleBody)(policy.model, policy.reward_adapters)

    def _take_ends(self, policy: PolicyWeights) -> None:
        """What comes before the body and after it, outside any graph."""
        head, self._form = policy.model.get_output_embeddings(), head_form(policy.model) or HeadForm()
        self._shifts = F.pad(policy.scaled_offsets.flatten(0, 1), (0, 0, 1, 0))
        self._head, self._head_dtype = product(head.weight, head.bias), head.weight.dtype

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)
