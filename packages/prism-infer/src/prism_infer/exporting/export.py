"""`export`: a blend policy at some weights, or a baseline, as files that need none of our packages."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import torch
from transformers import AutoConfig

from prism_infer.errors import PrismError, blame
from prism_infer.exporting.adapters import joined
from prism_infer.exporting.base_files import Source, first_base, use_base_files
from prism_infer.exporting.checks import export_scales
from prism_infer.files import Location, check_unused, staged
from prism_infer.model.loading import DType, load_tokenizer, pick_dtype
from prism_infer.model.lora import Adapter
from prism_infer.policy.backbone import load_backbone, read_adapters, save_model
from prism_infer.policy.base import find_base
from prism_infer.policy.config import PolicyConfig, Weights
from prism_infer.policy.storage import locate, read_config

BASE, SHARED, MANIFEST = "base", "shared", "adapters.json"
TEMPLATE = "chat_template.jinja"


def export(
    policy: Location,
    out: Location,
    *,
    weights: Weights = None,
    strength: float | None = None,
    adapter: bool = False,
    gguf: bool = False,
    dtype: DType = None,
    revision: str | None = None,
    base_model: Location | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Write the plain model that `policy` is at `weights` to the new folder `out`.

    Args:
        adapter: write a PEFT adapter instead. Without weights, a blend gives its shared one and one per reward.
        gguf: also write each adapter in llama.cpp's format.
        dtype: of a model; by default the one that it was trained in.
    """
    folder, out = locate(policy, revision=revision), Path(out).expanduser().resolve()
    config = read_config(folder)
    scales = export_scales(config, weights, strength)
    if gguf and not adapter:
        raise PrismError("--gguf writes adapters; add --adapter, or import the plain model with llama.cpp or Ollama")
    check_unused(out)
    shared, rewards = read_adapters(folder, config)
    if read_config(folder).step != config.step:
        raise PrismError(f"{policy} was saved again while it loaded; run the command again")
    precision = pick_dtype(config.dtype or "float32" if dtype in (None, "auto") else dtype, torch.device("cpu"))
    writer = _Writer(folder, config, precision, base_model, trust_remote_code, gguf)
    exact = joined(shared, rewards.at(scales)) if rewards else shared
    with blame(f"cannot write to {out}"), staged(out) as staging:
        if not adapter:
            return writer.write_model(exact, staging)
        if rewards and weights is None:
            ends = {name: joined(None, rewards.at(tuple(config.all_on(name).values()))) for name in config.rewards}
            parts = {SHARED: shared} | {_folder_of(name): own for name, own in ends.items()}
            _write_manifest(config, shared is not None, strength, staging)
        elif exact:
            parts = {".": exact}
        else:
            raise PrismError("at these weights the policy is a whole model with nothing added; leave --adapter out")
        if not shared:  # what the rewards share was trained into the model itself
            writer.write_model(None, staging / BASE)
        base = find_base(config, folder, base_model) if shared else (str(out / BASE), None)
        if shared:
            writer.write_template(base, staging)
        for name, part in parts.items():
            if part:
                writer.write_adapter(part, base, staging / name)


@dataclass(frozen=True)
class _Writer:
    folder: Path
    config: PolicyConfig
    dtype: torch.dtype
    base_model: Location | None
    trust_remote_code: bool
    gguf: bool

    def write_model(self, adapter: Adapter | None, out: Path) -> None:
        folder, config, trust = self.folder, self.config, self.trust_remote_code
        model = load_backbone(
            folder, config, adapter, dtype=self.dtype, base_model=self.base_model, trust_remote_code=trust
        )
        save_model(model, config, out)
        load_tokenizer(folder, trust_remote_code=trust).save_pretrained(out)
        use_base_files(out, first_base(folder, config, self.base_model), (str(folder), None), trust_remote_code=trust)

    def write_template(self, base: Source, out: Path) -> None:
        """If the policy prompts otherwise than the model that an engine will load."""
        own, usual = (
            load_tokenizer(source, revision=revision, trust_remote_code=self.trust_remote_code).chat_template
            for source, revision in ((str(self.folder), None), base)
        )
        if isinstance(own, str) and own != usual:
            (out / TEMPLATE).write_text(own, encoding="utf-8")

    def write_adapter(self, adapter: Adapter, base: Source, out: Path) -> None:
        name, revision = base
        config = dataclasses.replace(adapter.config, base_model_name_or_path=name, revision=revision, lora_dropout=0.0)
        check_unused(out, besides=[BASE, TEMPLATE])  # two rewards' names may differ only in case
        Adapter(config, adapter.tensors).save(out)
        if self.gguf:
            try:
                from prism_infer.exporting.gguf_adapter import write_gguf
            except ModuleNotFoundError as error:
                raise PrismError(f"--gguf needs {error.name}: pip install gguf") from error
            source = self.folder if "config.json" in self.config.files else name
            model = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=self.trust_remote_code)
            write_gguf(adapter, model, out / "adapter.gguf")


def _folder_of(reward: str) -> str:
    return f"reward-{quote(reward, safe='')}"


def _write_manifest(config: PolicyConfig, has_shared: bool, strength: float | None, out: Path) -> None:
    """All that a client needs to turn weights into scales."""
    manifest = {
        "shared": SHARED if has_shared else None,
        "rewards": {name: _folder_of(name) for name in config.rewards},
        "default_weights": config.default_shares,
        "strength": config.strength if strength is None else strength,
        "scale": "1 for the shared adapter, and strength * (weight - default weight) for a reward's; weights sum to 1",
    }
    (out / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
