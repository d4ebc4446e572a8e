"""A backbone, its branches' offsets and its tokenizer."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prism_infer.engine.engine import DEFAULT_BATCH_SIZE, Engine, check_request
from prism_infer.engine.request import Completion, Request, Sampling, derive_seed
from prism_infer.errors import PrismError, blame
from prism_infer.model.loading import (
    Device,
    DType,
    Location,
    exact_revision,
    load_model,
    load_tokenizer,
    pick_device,
    pick_dtype,
    prepare_model,
    source_name,
)
from prism_infer.model.lora import ADAPTER_WEIGHTS, Adapter
from prism_infer.policy.config import PolicyConfig, Weights, make_branches
from prism_infer.policy.storage import PREFIXES, locate, read_config, write_policy
from prism_infer.prompts.encoding import Prompt, closing_length, encode_prompt, stop_token_ids


@dataclass(eq=False)
class Policy:
    """Branch k reads the prompt with `prefix_scale · offsets[k]` added to its last P embeddings.

    `model` is a plain transformers model, with any adapter merged; `offsets` is [K,P,D] in float32.
    """

    model: PreTrainedModel = field(repr=False)
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    config: PolicyConfig
    offsets: Tensor = field(repr=False)
    adapter: Adapter | None = field(default=None, repr=False)

    @classmethod
    def from_model(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        rewards: Sequence[str] | None = None,
        *,
        prefix_length: int | None = None,
    ) -> "Policy":
        """An untrained policy around a loaded model, which it freezes. Without rewards it has a single branch."""
        plain = rewards is None
        branches = make_branches(rewards or [], shared=plain, negative=not plain)
        table = model.get_input_embeddings().weight
        config = PolicyConfig(
            base_model=source_name(model.name_or_path) if model.name_or_path else model.config.model_type,
            branches=branches,
            prefix_length=prefix_length or (1 if plain else closing_length(tokenizer)),
            prefix_scale=table.detach().float().std().item(),
            stop_token_ids=stop_token_ids(model, tokenizer),
            default_weights={name: 1 / len(rewards or []) for name in rewards or []},
        )
        offsets = torch.zeros(len(branches), config.prefix_length, table.shape[1], device=table.device)
        return cls(prepare_model(model), tokenizer, config, offsets)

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
        trust_remote_code: bool = False,
    ) -> "Policy":
        """An untrained policy, which decodes exactly as the base model does."""
        device = pick_device(device)
        options: dict[str, Any] = {
            "revision": exact_revision(model_id, revision),
            "trust_remote_code": trust_remote_code,
        }
        model = load_model(model_id, dtype=pick_dtype(dtype, device), **options).to(device)
        policy = cls.from_model(model, load_tokenizer(model_id, **options), rewards, prefix_length=prefix_length)
        policy.config = policy.config.model_copy(update={"base_revision": options["revision"]})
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
    ) -> "Policy":
        """Load a run folder, a policy folder or a hub id. `base_model` says where an adapter's base has moved to."""
        device = pick_device(device)
        dtype = pick_dtype(dtype, device)
        folder = locate(source, revision=revision)
        config = read_config(folder)
        with blame(f"{folder / PREFIXES} is damaged"):
            offsets = load_file(folder / PREFIXES)["offsets"].float()
        tokenizer = load_tokenizer(folder, trust_remote_code=trust_remote_code)
        adapter = None
        if ADAPTER_WEIGHTS in config.files:
            with blame(f"the adapter in {folder} is damaged"):
                adapter = Adapter.load(folder)
                base, pinned = (base_model, None) if base_model else (config.base_model, config.base_revision)
                model = adapter.merge_into(
                    load_model(base, dtype=dtype, revision=pinned, trust_remote_code=trust_remote_code)
                )
        else:
            model = load_model(folder, dtype=dtype, trust_remote_code=trust_remote_code)
        expected = [len(config.branches), config.prefix_length, model.get_input_embeddings().weight.shape[1]]
        if list(offsets.shape) != expected or not offsets.isfinite().all():
            raise PrismError(f"{folder / PREFIXES} is damaged: it must hold finite offsets of shape {expected}")
        return cls(prepare_model(model).to(device), tokenizer, config, offsets.to(device), adapter)

    def save_pretrained(self, folder: Location) -> None:
        def write_files(staging: Path) -> None:
            save_file({"offsets": self.offsets.detach().cpu().contiguous()}, staging / PREFIXES)
            self.tokenizer.save_pretrained(staging)
            if self.adapter:
                self.adapter.save(staging)
            else:
                self.model.save_pretrained(staging)

        write_policy(Path(folder), self.config, write_files)

    @property
    def scaled_offsets(self) -> Tensor:
        return self.config.prefix_scale * self.offsets.detach()

    def requests(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        *,
        weights: Weights | Sequence[Weights] = None,
        gamma: float | Sequence[float | None] | None = None,
    ) -> list[Request]:
        """Encode and check prompts. Each gets its own seed, from the given one and its place in the list."""
        if isinstance(prompts, str | Mapping) or any(isinstance(prompt, Mapping) for prompt in prompts):
            raise PrismError("prompts must be a list of prompts; wrap a single string or conversation in a list")
        all_weights, gammas = _per_prompt("weights", weights, len(prompts)), _per_prompt("gamma", gamma, len(prompts))
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                request = Request(
                    tuple(encode_prompt(self.tokenizer, prompt)),
                    self.config.coefficients(all_weights[index], gammas[index]),
                    for_row(sampling, index),
                )
                check_request(self, request)
            except PrismError as error:
                raise PrismError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
            requests.append(request)
        return requests

    def engine_for(
        self, requests: Sequence[Request], *, max_batch_size: int = DEFAULT_BATCH_SIZE, **options: Any
    ) -> Engine:
        """An `Engine` whose cache is no larger than `requests` need."""
        entries = max(request.cache_entries(self.config.prefix_length) for request in requests)
        return Engine(self, row_entries=entries, max_batch_size=min(max_batch_size, len(requests)), **options)

    def decode(self, requests: Sequence[Request], **engine_options: Any) -> list[Completion]:
        return list(self.engine_for(requests, **engine_options).in_order(requests)) if requests else []

    def generate(
        self,
        prompts: Sequence[Prompt],
        weights: Weights | Sequence[Weights] = None,
        *,
        gamma: float | Sequence[float | None] | None = None,
        max_batch_size: int = DEFAULT_BATCH_SIZE,
        kv_budget_gb: float | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        """One completion per prompt.

        Args:
            weights: a weight for every reward, or a preset's name, or a list of those with one per prompt.
            gamma: the negative branch's weight, or one per prompt.
            sampling: the fields of `Sampling`, such as `max_new_tokens`, `temperature` and `seed`.
        """
        requests = self.requests(prompts, Sampling(**sampling), weights=weights, gamma=gamma)
        return self.decode(requests, max_batch_size=max_batch_size, kv_budget_gb=kv_budget_gb)


def for_row(sampling: Sampling, index: int) -> Sampling:
    """The settings of the `index`th completion drawn under one seed."""
    return sampling if sampling.seed is None else dataclasses.replace(sampling, seed=derive_seed(sampling.seed, index))


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise PrismError(f"{name} has {len(value)} entries for {count} prompts; give one, or one per prompt")
    return value
