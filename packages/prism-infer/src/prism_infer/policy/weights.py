"""A backbone, its branches' offsets and its tokenizer: making, loading and saving them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prism_infer.errors import PrismError, blame
from prism_infer.files import Location
from prism_infer.model.blend import BLEND_WEIGHTS, RewardAdapters
from prism_infer.model.loading import (
    Device,
    DType,
    exact_revision,
    load_model,
    load_tokenizer,
    pick_device,
    pick_dtype,
    source_name,
)
from prism_infer.model.lora import Adapter
from prism_infer.model.paths import prepare_model
from prism_infer.policy.backbone import load_backbone, read_adapters, save_model
from prism_infer.policy.base import weights_fingerprint
from prism_infer.policy.config import PolicyConfig, make_branches
from prism_infer.policy.storage import PREFIXES, locate, read_config, write_policy
from prism_infer.prompts.constraint import Grammars
from prism_infer.prompts.encoding import closing_length, newline_id, stop_token_ids
from prism_infer.prompts.vocabulary import Vocabulary

logger = logging.getLogger("prism")


@dataclass(eq=False)
class PolicyWeights:
    """Branch k reads the prompt and any inserted ids, with `prefix_scale · offsets[k]` added to the last P.

    `model` is a plain transformers model, with any adapter merged; `offsets` is [K,P,D] in float32.
    For a blend policy it is the model at the default weights, and `reward_adapters` move it from there.
    `Policy` adds decoding.
    """

    model: PreTrainedModel = field(repr=False)
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    config: PolicyConfig
    offsets: Tensor = field(repr=False)
    vocabulary: Vocabulary = field(repr=False)
    adapter: Adapter | None = field(default=None, repr=False)
    reward_adapters: RewardAdapters | None = field(default=None, repr=False)

    @classmethod
    def from_model(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        rewards: Sequence[str] | None = None,
        *,
        prefix_length: int | None = None,
        insert_prefix: bool = False,
    ) -> Self:
        """An untrained policy around a loaded model, which it freezes. Without rewards it has a single branch.

        With `insert_prefix` the prefix is new positions after the prompt, which start as newlines, as in the paper.
        """
        plain, vocabulary = rewards is None, Vocabulary(tokenizer)
        prefix_length = prefix_length or (1 if plain or insert_prefix else closing_length(tokenizer))
        branches = make_branches(rewards or [], shared=plain, negative=not plain)
        table = model.get_input_embeddings().weight
        config = PolicyConfig(
            base_model=source_name(model.name_or_path) if model.name_or_path else model.config.model_type,
            branches=branches,
            prefix_length=prefix_length,
            inserted_ids=(newline_id(tokenizer),) * prefix_length if insert_prefix else (),
            prefix_scale=table.detach().float().std().item(),
            stop_token_ids=stop_token_ids(model, tokenizer),
            default_weights={name: 1 / len(rewards or []) for name in rewards or []},
        )
        offsets = torch.zeros(len(branches), config.prefix_length, table.shape[1], device=table.device)
        return cls(prepare_model(model), tokenizer, config, offsets, vocabulary)

    @classmethod
    def from_base(
        cls,
        model_id: Location,
        rewards: Sequence[str] | None = None,
        *,
        dtype: DType = None,
        device: Device = None,
        revision: str | None = None,
        prefix_length: int | None = None,
        insert_prefix: bool = False,
        trust_remote_code: bool = False,
        text_only: bool = False,
    ) -> Self:
        """An untrained policy, which decodes exactly as the base model does unless its prefix is inserted."""
        device = pick_device(device)
        options: dict[str, Any] = {
            "revision": exact_revision(model_id, revision),
            "trust_remote_code": trust_remote_code,
        }
        model = load_model(model_id, dtype=pick_dtype(dtype, device), text_only=text_only, **options).to(device)
        policy = cls.from_model(
            model,
            load_tokenizer(model_id, **options),
            rewards,
            prefix_length=prefix_length,
            insert_prefix=insert_prefix,
        )
        base = {"base_revision": options["revision"], "base_fingerprint": weights_fingerprint(model_id)}
        policy.config = policy.config.model_copy(update=base | {"text_only_base": text_only})
        return policy

    @classmethod
    def from_pretrained(
        cls,
        source: Location,
        *,
        dtype: DType = None,
        device: Device = None,
        revision: str | None = None,
        base_model: Location | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Load a run folder, a policy folder or a hub id. `base_model` says where an adapter's base has moved to."""
        device = pick_device(device)
        dtype = pick_dtype(dtype, device)
        folder = locate(source, revision=revision)
        config = read_config(folder)
        with blame(f"{folder / PREFIXES} is damaged"):
            offsets = load_file(folder / PREFIXES)["offsets"].float()
        tokenizer = load_tokenizer(folder, trust_remote_code=trust_remote_code)
        adapter, reward_adapters = read_adapters(folder, config)
        model = load_backbone(
            folder, config, adapter, dtype=dtype, base_model=base_model, trust_remote_code=trust_remote_code
        )
        if reward_adapters:
            with blame(f"{folder / BLEND_WEIGHTS} is damaged"):
                reward_adapters.check_fits(model)
        expected = [len(config.branches), config.prefix_length, model.get_input_embeddings().weight.shape[1]]
        if list(offsets.shape) != expected or not offsets.isfinite().all():
            raise PrismError(f"{folder / PREFIXES} is damaged: it must hold finite offsets of shape {expected}")
        for name, preset in config.presets.items():
            if preset.confirmed_at_step not in (None, config.step):
                logger.warning(
                    "The preset %r was confirmed at step %s, and this policy is at step %s; tune it again.",
                    *(name, preset.confirmed_at_step, config.step),
                )
        model = prepare_model(model.to(device))
        return cls(model, tokenizer, config, offsets.to(device), Vocabulary(tokenizer), adapter, reward_adapters)

    def save_pretrained(self, folder: Location) -> None:
        def write_files(staging: Path) -> None:
            save_file({"offsets": self.offsets.detach().cpu().contiguous()}, staging / PREFIXES)
            self.tokenizer.save_pretrained(staging)
            if self.reward_adapters:
                self.reward_adapters.save(staging)
            if self.adapter:
                self.adapter.save(staging)
            else:
                save_model(self.model, self.config, staging)

        write_policy(Path(folder).expanduser(), self.config, write_files)

    @property
    def scaled_offsets(self) -> Tensor:
        return self.config.prefix_scale * self.offsets.detach()

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.vocabulary, self.config.stop_token_ids)
