"""The general forward pass: a plain row per branch, with the model's own attention and logits."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.model.blend import Scales, scales_tensor, set_scales
from prism_infer.model.features import head_form
from prism_infer.model.packing import Group
from prism_infer.model.positions import rope_switch


class Lane(NamedTuple):
    """Tokens as one branch reads them: its offsets go on the last P of the first `prompt_length`."""

    ids: tuple[int, ...]
    prompt_length: int
    branch: int
    scales: Scales = ()


def lay_out(lanes: Sequence[Lane], offsets: Tensor, *, pad_left: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Token ids and their attention mask, [lanes,T] each, and what is added to their embeddings, [lanes,T,D]."""
    prefix_length, width = offsets.shape[1], max(len(lane.ids) for lane in lanes)
    starts = [width - len(lane.ids) if pad_left else 0 for lane in lanes]
    rows = [[0] * at + [*lane.ids] + [0] * (width - at - len(lane.ids)) for lane, at in zip(lanes, starts, strict=True)]
    facts = [(at, len(lane.ids), lane.prompt_length, lane.branch) for lane, at in zip(lanes, starts, strict=True)]
    start, length, prompt_length, branch = torch.tensor(facts, device=offsets.device).T[..., None]
    position = torch.arange(width, device=offsets.device) - start
    mask = (position >= 0) & (position < length)
    slot = position - (prompt_length - prefix_length)
    slot = torch.where(mask & (slot >= 0) & (slot < prefix_length), slot, prefix_length)  # which adds nothing
    table = F.pad(offsets, (0, 0, 0, 1)).flatten(0, 1)
    shifts = table.index_select(0, (branch * (prefix_length + 1) + slot).flatten()).unflatten(0, slot.shape)
    return torch.tensor(rows, device=offsets.device), mask.long(), shifts


def call_model(
    model: PreTrainedModel, ids: Tensor, shifts: Tensor | None, scales: Tensor | None, **options: Any
) -> Any:
    """The model's output, with `shifts` added to its embeddings, and any adapters at `scales` [rows,N].

    Options that it does not name are left out.
    It is given ids and not embeddings, since some models look ids up in further tables, or scale only what they embed.
    """

    def shift(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
        fits = shifts is not None and embeddings.shape == shifts.shape
        return (embeddings + shifts).to(embeddings.dtype) if fits else embeddings  # type: ignore[operator]

    set_scales(model, None if scales is None else scales.repeat_interleave(ids.shape[1], 0))
    named = inspect.signature(model.forward).parameters
    with model.get_input_embeddings().register_forward_hook(shift):
        return model(input_ids=ids, **{name: value for name, value in options.items() if name in named})


@contextmanager
def head_inputs(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Collects the hidden states that reach the head, and lets it project only the last position."""
    seen: list[Tensor] = []

    def note(_module: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        seen.append(inputs[0])
        return inputs[0][:, -1:].detach()

    # Before ZeRO-3's own hook, which would expect a backward pass through the head.
    with model.get_output_embeddings().register_forward_pre_hook(note, prepend=True):
        yield seen


def rows_forward(model: PreTrainedModel, groups: Sequence[Group], offsets: Tensor) -> Tensor:
    """The features that predict each completion token, under each branch's offsets [K,P,D]. -> [K,tokens,F].

    Padding goes on the right, where no causal model reads it.
    """
    pairs = [(group.prompt_ids, completion) for group in groups for completion in group.completions]
    lanes = [
        Lane((*group.prompt_ids, *reply[:-1]), len(group.prompt_ids), branch, group.scales)
        for branch in range(len(offsets))
        for group in groups
        for reply in group.completions
    ]
    scales = scales_tensor([lane.scales for lane in lanes], offsets.device)
    ids, mask, shifts = lay_out(lanes, offsets, pad_left=False)
    first, width = min(len(prompt) for prompt, _ in pairs) - 1, ids.shape[1]

    def between(start: int, end: int) -> Tensor:
        with ExitStack() as stack:
            hidden = stack.enter_context(head_inputs(model)) if head_form(model) else []
            output = call_model(
                model, ids[:, :end], shifts[:, :end], scales, use_cache=False, logits_to_keep=end - start
            )
        return (hidden[0] if hidden else output.logits)[:, start - end :]

    switch = rope_switch(model.config)
    if switch and first < switch < width:  # the earlier tokens were sampled at the short frequencies
        features = torch.cat([between(first, switch), between(switch, width)], 1)
    else:
        features = between(first, width)
    starts = ids.new_tensor([[len(prompt) - 1] for prompt, _ in pairs])
    predicts = (torch.arange(first, width, device=ids.device) >= starts) & mask[: len(pairs), first:].bool()
    return features.unflatten(0, (len(offsets), -1))[:, predicts]
