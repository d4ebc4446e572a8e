"""Making a saved model load wherever its base does.

transformers 5 writes a config and a tokenizer that older releases and Ollama misread. So the base model's own files
take their place, if they are still to be had and describe the same model.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from prism_infer.errors import PrismError
from prism_infer.files import Location
from prism_infer.model.loading import load_tokenizer
from prism_infer.model.lora import ADAPTER_WEIGHTS
from prism_infer.policy.backbone import files_of
from prism_infer.policy.base import find_base
from prism_infer.policy.config import PolicyConfig
from prism_infer.policy.storage import CONFIG, read_config

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
_PASSING = ("_name_or_path", "dtype", "transformers_version")  # of a config

Source = tuple[str, str | None]  # a folder or a hub id, and its revision


def first_base(folder: Path, config: PolicyConfig, given: Location | None = None) -> Source:
    """The model that a policy descends from, through any warm start or teacher. Failing that, the policy itself."""
    with suppress(PrismError):
        base, revision = (
            find_base(config, folder, given) if ADAPTER_WEIGHTS in config.files or given else _named(config)
        )
        seen = {base}
        while (Path(base) / CONFIG).exists() and (earlier := _named(read_config(Path(base))))[0] not in seen:
            base, revision = earlier
            seen.add(base)
        return base, revision
    return str(folder), None


def use_base_files(folder: Path, *candidates: Source, trust_remote_code: bool) -> None:
    """Give the model in `folder` the files of the first candidate that fits it."""
    dtype = json.loads((folder / "config.json").read_bytes())["dtype"]
    wanted, template = _description(folder, None, trust_remote_code)
    for source, revision in candidates:
        try:
            described, own_template = _description(source, revision, trust_remote_code)
            if described != wanted or (own_template != template and not isinstance(template, str)):
                continue
            files = files_of(source, revision, ("config.json", *_TOKENIZER_FILES))
        except (OSError, PrismError):
            continue
        for name in _TOKENIZER_FILES:
            (folder / name).unlink(missing_ok=True)
        for name, file in files.items():
            shutil.copyfile(file, folder / name)
        _amend(folder / "config.json", {"dtype": dtype, "torch_dtype": dtype}, add=False)
        if own_template != template:  # where every release and engine looks for it
            _amend(folder / "tokenizer_config.json", {"chat_template": template}, add=True)
            for name in ("chat_template.jinja", "chat_template.json"):
                (folder / name).unlink(missing_ok=True)
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        return


def _amend(file: Path, changes: dict[str, Any], *, add: bool) -> None:
    fields = json.loads(file.read_bytes()) if file.exists() else {}
    fields |= {name: value for name, value in changes.items() if add or name in fields}
    file.write_text(json.dumps(fields, indent=2) + "\n")


def _named(config: PolicyConfig) -> Source:
    return config.base_model, config.base_revision


def _description(model: Location, revision: str | None, trust_remote_code: bool) -> tuple[list[Any], Any]:
    """What its config and its tokenizer mean once they are loaded, and apart from that its chat template."""

    def lasting(fields: Any) -> Any:
        is_mapping = isinstance(fields, dict)
        return {name: lasting(item) for name, item in fields.items() if name not in _PASSING} if is_mapping else fields

    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    tokenizer = load_tokenizer(model, **options)
    config = lasting(AutoConfig.from_pretrained(model, **options).to_dict())
    return [config, tokenizer.get_vocab(), tokenizer.eos_token], tokenizer.chat_template
