"""Replaying a decoding pass as a CUDA graph, which spares the launch of its hundreds of kernels."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prism_infer.engine.ragged import Ragged, Span, Token

Pass = Callable[[], Tensor]
Capture = Callable[[Pass], Pass]  # gives a function that repeats a pass on whatever its inputs then hold


class Inputs(NamedTuple):
    """A `Ragged` on the device, with its spans cut into the kernel's tiles."""

    tokens: Tensor
    tiles: Tensor
    table: Tensor
    scales: Tensor | None


def padded_size(tokens: int) -> int:
    """There is a graph for each of these: powers of two up to 32, and then its multiples."""
    return 1 << (tokens - 1).bit_length() if tokens <= 32 else (tokens + 31) // 32 * 32


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class CudaCapture:
    """Its graphs share their memory, so use one's result before replaying another."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, run: Pass) -> Pass:
        stream, mode = _capture_stream(torch.cuda.current_device()), torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run()  # compiles the kernels, and makes what cuBLAS and the model build on first use
            torch.cuda.set_sync_debug_mode("error")  # a pass that waits for the device must fail here, not in a capture
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class Graphs:
    """Passes are padded with tokens that are all zeros: they write to the scratch block, and no tile has them."""

    def __init__(self, run: Callable[[Inputs], Tensor], capture: Capture, table: Tensor, rewards: int) -> None:
        self._run, self._capture, self._table, self._rewards = run, capture, table, rewards
        self._graphs: dict[int, tuple[Inputs, Pass]] = {}

    def prepare(self, size: int) -> tuple[Inputs, Pass]:
        if size not in self._graphs:
            table = self._table
            inputs = Inputs(
                table.new_zeros(len(Token._fields), size),
                table.new_zeros(2 * size, len(Span._fields)),
                table,
                table.new_zeros(size, self._rewards, dtype=torch.float32) if self._rewards else None,
            )
            run = self._run
            self._graphs[size] = inputs, self._capture(lambda: run(inputs))
        return self._graphs[size]

    def __call__(self, ragged: Ragged, tiles: np.ndarray) -> Tensor:
        count = ragged.tokens.shape[1]
        inputs, replay = self.prepare(padded_size(count))
        _fill(inputs.tokens, ragged.tokens)
        _fill(inputs.tiles, tiles)
        _fill(inputs.table[: len(ragged.table)], ragged.table)
        if inputs.scales is not None and ragged.scales is not None:
            _fill(inputs.scales, ragged.scales)
        return replay()[:count]


def _fill(target: Tensor, values: np.ndarray) -> None:
    padded = np.zeros(target.shape, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    target.copy_(torch.from_numpy(padded), non_blocking=True)
