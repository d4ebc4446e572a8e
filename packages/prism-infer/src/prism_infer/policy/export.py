"""Writing a plain model that loads wherever its base does, and stops where the policy stops."""

import shutil
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from prism_infer.policy.config import PolicyConfig

# What a base model has besides weights and tokenizer, and that engines ask for.
_COMPANIONS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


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
        for name in _COMPANIONS:
            options = {"revision": config.base_revision, "_raise_exceptions_for_missing_entries": False}
            if found := cached_file(model.name_or_path, name, **options):
                shutil.copyfile(found, folder / name)
