"""What a run starts from: a plain model, a PEFT adapter, a run or a policy, or a model that is loaded already."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from prism_infer import PolicyConfig, PrismError
from prism_infer.internal import (
    ADAPTER_WEIGHTS,
    CONFIG,
    Location,
    blame,
    copy_model,
    exact_revision,
    find_base,
    load_model,
    locate,
    read_config,
    round_unbiased,
    source_name,
    weights_fingerprint,
)

_ADAPTER_CONFIG = "adapter_config.json"

Loaded = tuple[PreTrainedModel | PeftModel, PreTrainedTokenizerBase]
Start = Location | Loaded


@dataclass(frozen=True)
class StartingPoint:
    """Args:
    source, revision: a hub model, or a folder.
    base: the model that an adapter there fits, and its revision.
    policy: its config, if it is a policy.
    lasts: whether it is a plain model, which the run's adapter can go on referring to.
    """

    source: str
    revision: str | None = None
    base: tuple[str, str | None] | None = None
    policy: PolicyConfig | None = None
    lasts: bool = True
    scratch: tempfile.TemporaryDirectory[str] | None = None  # holds a loaded model's files

    @classmethod
    def of(cls, start: "Start | StartingPoint", revision: str | None, base_model: str | None) -> "StartingPoint":
        if isinstance(start, StartingPoint):
            return start
        if isinstance(start, tuple):
            return cls._saved(*start)
        if not any(_has(start, name, revision) for name in ("run.json", CONFIG, _ADAPTER_CONFIG)):
            return cls(source_name(start), exact_revision(start, revision))
        folder = locate(start, revision=revision).resolve()
        if (folder / CONFIG).exists():
            policy = read_config(folder)
            base = find_base(policy, folder, base_model) if ADAPTER_WEIGHTS in policy.files else None
            plain = not (base or policy.blended or len(policy.branches) > 1) and folder == Path(start).resolve()
            return cls(str(folder), None, base, policy, lasts=plain)
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise PrismError(f"the adapter {start} has no {ADAPTER_WEIGHTS}; save it again, in that format")
        with blame(f"cannot read the adapter {start}"):
            adapter = PeftConfig.from_pretrained(str(folder))
        if not (name := base_model or adapter.base_model_name_or_path):
            raise PrismError(f"the adapter {start} does not name its base model; set base_model")
        pinned = exact_revision(name, None if base_model else adapter.revision)
        return cls(str(folder), None, (source_name(name), pinned), lasts=False)

    @classmethod
    def _saved(cls, model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase) -> "StartingPoint":
        """The caller's model stays as it is."""
        if isinstance(model, PeftModel):
            model = copy_model(model, lambda data: data.to("cpu", torch.float32, copy=True)).merge_and_unload()
        scratch = tempfile.TemporaryDirectory(prefix="prism-start-")
        with blame("cannot save a copy of the model"):
            model.save_pretrained(scratch.name)
            tokenizer.save_pretrained(scratch.name)
        return cls(scratch.name, lasts=False, scratch=scratch)

    @property
    def architecture(self) -> tuple[str, str | None]:
        """The model whose config.json describes what is trained, and its revision."""
        return self.base or (self.source, self.revision)

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """Fine-tuning often changes the template, so an adapter's own comes first."""
        return (self.source, None) if Path(self.source, "tokenizer_config.json").exists() else self.architecture

    def base_identity(self) -> dict[str, Any]:
        """What an adapter's own files leave unsaid."""
        return {"base model": weights_fingerprint(self.base[0]) or self.base} if self.base else {}

    def merged_adapter(self, dtype: torch.dtype, *, trust_remote_code: bool) -> PreTrainedModel:
        """Any kind that PEFT can merge. It does so in float32, since a fine-tuning's change is small."""
        name, revision = self.architecture
        model = load_model(name, dtype=torch.float32, revision=revision, trust_remote_code=trust_remote_code)
        with blame(f"the adapter {self.source} does not fit {name}"):
            adapted = PeftModel(model, PeftConfig.from_pretrained(self.source))
            report = adapted.load_adapter(self.source, "default", torch_device="cpu")
            if odd := [*report.missing_keys, *report.unexpected_keys]:
                raise ValueError(f"see {odd[0]}")
            model = adapted.merge_and_unload()
        for parameter in model.parameters():
            parameter.data = round_unbiased(parameter.data, dtype)
        return model


def _has(source: Location, name: str, revision: str | None) -> bool:
    if (folder := Path(source).expanduser()).is_dir():
        return (folder / name).exists()
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    with blame(f"cannot load model {str(source)!r} (a folder or a hub id)"):
        return bool(cached_file(source, name, revision=revision, **quiet))
