"""The fallback for models that do not fold: a plain row per branch, with the model's own attention and logits."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from prism_infer.model.packing import Group


def left_pad(prompts: Sequence[Sequence[int]], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask, [prompts,`width` or more] each."""
    width = max(width, *map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    starts = torch.tensor([width - len(prompt) for prompt in prompts], device=device)
    return ids, (torch.arange(width, device=device) >= starts[:, None]).long()


def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def rows_forward(model: PreTrainedModel, groups: Sequence[Group], offsets: Tensor) -> Tensor:
    """The logits that predict each completion token, under each branch's offsets [K,P,D]. -> [K,tokens,V]."""
    branches, prefix_length, _ = offsets.shape
    device = offsets.device
    prompts = [group.prompt_ids for group in groups for _ in group.completions]
    completions = [torch.tensor(ids, device=device) for group in groups for ids in group.completions]
    ids, mask = left_pad(prompts, prefix_length, device)
    tokens = pad_sequence(completions, batch_first=True)
    real = pad_sequence([torch.ones_like(ids) for ids in completions], batch_first=True)
    shifts = F.pad(offsets, (0, 0, ids.shape[1] - prefix_length, tokens.shape[1] - 1))
    embeddings = model.get_input_embeddings()(torch.cat([ids, tokens[:, :-1]], 1))
    mask = torch.cat([mask, real[:, 1:]], 1).repeat(branches, 1)
    logits = model(
        inputs_embeds=(embeddings + shifts[:, None]).to(embeddings.dtype).flatten(0, 1),
        attention_mask=mask,
        position_ids=positions_of(mask),
        use_cache=False,
        logits_to_keep=tokens.shape[1],
    ).logits[:, -tokens.shape[1] :]
    return logits.unflatten(0, (branches, -1))[:, real.bool()]
