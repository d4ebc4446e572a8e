"""Reading and writing the model in a policy folder, which is whole or an adapter on a base model."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from prism_infer.errors import blame
from prism_infer.files import Location
from prism_infer.model.blend import BLEND_WEIGHTS, RewardAdapters
from prism_infer.model.loading import load_model
from prism_infer.model.lora import ADAPTER_WEIGHTS, Adapter
from prism_infer.policy.base import find_base
from prism_infer.policy.config import PolicyConfig

# What a base model has besides weights and tokenizer, and that engines ask for.
_COMPANIONS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def read_adapters(folder: Path, config: PolicyConfig) -> tuple[Adapter | None, RewardAdapters | None]:
    """The shared one, unless the model is whole, and a blend's for its rewards."""
    with blame(f"the adapter in {folder} is damaged"):
        shared = Adapter.load(folder) if ADAPTER_WEIGHTS in config.files else None
    with blame(f"{folder / BLEND_WEIGHTS} is damaged"):
        return shared, RewardAdapters.load(folder, len(config.blended)) if config.blended else None


def load_backbone(
    folder: Path,
    config: PolicyConfig,
    adapter: Adapter | None,
    *,
    dtype: torch.dtype,
    base_model: Location | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """The folder's whole model, or else its base model, on the CPU and with `adapter` merged."""
    whole = ADAPTER_WEIGHTS not in config.files
    source, revision = (str(folder), None) if whole else find_base(config, folder, base_model)
    text_only = config.text_only_base and not whole
    model = load_model(source, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code, text_only=text_only)
    with blame(f"the adapter in {folder} is damaged"):
        return adapter.merge_into(model) if adapter else model


def save_model(model: PreTrainedModel, config: PolicyConfig, folder: Path) -> None:
    own = model.generation_config
    model.generation_config = GenerationConfig()  # transformers refuses to save some that it loads
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own
    settings = GenerationConfig.from_dict(own.to_diff_dict() | {"eos_token_id": list(config.stop_token_ids) or None})
    settings.to_json_file(folder / "generation_config.json")
    if model.name_or_path and model.config.get_text_config() is not model.config:
        for name, file in files_of(model.name_or_path, config.base_revision, _COMPANIONS).items():
            shutil.copyfile(file, folder / name)


def files_of(model: str, revision: str | None, names: Sequence[str]) -> dict[str, Path]:
    """Those of them that a folder or a hub model has."""
    options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    return {name: Path(found) for name in names if (found := cached_file(model, name, **options))}
