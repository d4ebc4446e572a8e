"""Writing a plain model that loads wherever its base does, and stops where the policy stops."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from prism_infer.errors import PrismError
from prism_infer.files import Location, write_atomically
from prism_infer.model.loading import load_tokenizer
from prism_infer.policy.config import PolicyConfig
from prism_infer.policy.storage import CONFIG, PREFIXES, read_config

# What a base model has besides weights and tokenizer, and that engines ask for.
_COMPANIONS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
_PASSING = ("_name_or_path", "dtype", "transformers_version")  # of a config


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
        for name, file in _files_of(model.name_or_path, config.base_revision, _COMPANIONS).items():
            shutil.copyfile(file, folder / name)


def export_model(source: Path, origin: PolicyConfig, out: Path, *, trust_remote_code: bool = False) -> None:
    """Copy the whole model of the policy in `source`, which descends from `origin`, without its branches.

    transformers 5 writes a config and a tokenizer that older releases and Ollama misread. So the base model's own
    files take their place, if they are still to be had and describe the same model.
    """
    files = {name: source / name for name in read_config(source).files if name != PREFIXES}
    with suppress(OSError, PrismError):
        base, revision = _first_base(origin)
        if _description(base, revision, trust_remote_code) == _description(source, None, trust_remote_code):
            own = _files_of(base, revision, ("config.json", *_TOKENIZER_FILES))
            files = {name: file for name, file in files.items() if name not in _TOKENIZER_FILES} | own
    for name, file in files.items():
        (out / name).parent.mkdir(exist_ok=True)
        Path(shutil.copyfile(file, out / ".copying")).replace(out / name)
    saved, fields = (json.loads((folder / "config.json").read_bytes()) for folder in (source, out))
    fields |= {name: saved["dtype"] for name in ("dtype", "torch_dtype") if name in fields}
    write_atomically(out / "config.json", json.dumps(fields, indent=2) + "\n")


def _first_base(config: PolicyConfig) -> tuple[str, str | None]:
    """A warm start is a policy too, with a base of its own."""
    if (Path(config.base_model) / CONFIG).exists():
        config = read_config(Path(config.base_model))
    return config.base_model, config.base_revision


def _description(model: Location, revision: str | None, trust_remote_code: bool) -> list[Any]:
    """What its config and its tokenizer mean once they are loaded."""

    def lasting(fields: Any) -> Any:
        is_mapping = isinstance(fields, dict)
        return {name: lasting(item) for name, item in fields.items() if name not in _PASSING} if is_mapping else fields

    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    tokenizer = load_tokenizer(model, **options)
    config = lasting(AutoConfig.from_pretrained(model, **options).to_dict())
    return [config, tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token]


def _files_of(model: str, revision: str | None, names: Sequence[str]) -> dict[str, Path]:
    """Those of them that a folder or a hub model has."""
    options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    return {name: Path(found) for name in names if (found := cached_file(model, name, **options))}
