"""Finding, reading and writing policy folders."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download

from prism_infer.errors import PrismError, blame
from prism_infer.files import STAGING, Location, check_unused, write_atomically
from prism_infer.policy.config import FORMAT_VERSION, PolicyConfig, Preset

CONFIG = "prism_config.json"
PREFIXES = "prefixes.safetensors"

# transformers prefers these to whatever else is there.
_PREFERRED = ("adapter_config.json", "model.safetensors", "chat_template.jinja")


def locate(source: Location, *, revision: str | None = None) -> Path:
    """The folder that holds the files of a policy folder, a run folder or a hub id."""
    folder = Path(source).expanduser()
    if not folder.exists():
        with blame(f"{str(source)!r} is not a folder, and cannot be fetched as a hub id"):
            patterns = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.py"]
            folder = Path(
                snapshot_download(
                    str(source), revision=revision, allow_patterns=patterns, ignore_patterns="checkpoints/*"
                )
            )
    if (folder / "run.json").is_file() and not (folder / "policy").is_dir():
        raise PrismError(f"the run in {folder} has not saved a policy yet; train or resume it first")
    own = (folder / CONFIG).exists() and not (folder / "run.json").is_file()
    return folder / "policy" if (folder / "policy").is_dir() and not own else folder


def run_of(policy: Location) -> Path | None:
    """The run folder that `policy` is, or whose policy it is."""
    path = Path(policy).expanduser().resolve()
    candidates = [path]
    if path.name == "policy":
        candidates += [path.parent, path.parent.parent.parent]  # RUN/policy, or RUN/checkpoints/step-N/policy
    return next((folder for folder in candidates if (folder / "run.json").is_file()), None)


def read_config(folder: Path, *, whole: bool = True) -> PolicyConfig:
    """With `whole`, every file that it lists must be there."""
    if not (folder / CONFIG).is_file():
        raise PrismError(f"{folder} has no {CONFIG}; give a run folder or a saved policy")
    with blame(f"{folder / CONFIG} is damaged"):
        fields = json.loads((folder / CONFIG).read_bytes())
        if (version := fields.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise PrismError(
                f"{folder / CONFIG} has format_version {version!r}, and this release reads 1 to {FORMAT_VERSION}; "
                "upgrade prism-infer if the policy is newer"
            )
        if version < 3:  # the other fields that came later default to what earlier versions did
            step = folder / ".step"
            fields |= {
                "text_only_base": True,
                "tools_column": None,
                "step": step.read_text() if step.exists() else None,
            }
        config = PolicyConfig.model_validate(fields | {"format_version": FORMAT_VERSION})
    # Without its chat template, say, a policy would load and answer differently.
    for name in config.files if whole else ():
        if not (folder / name).is_file() or not (folder / name).stat().st_size:
            raise PrismError(f"the policy in {folder} is damaged: {name} is missing or empty; copy the whole folder")
    return config


def write_config(folder: Path, config: PolicyConfig) -> None:
    write_atomically(folder / CONFIG, config.model_dump_json(indent=2) + "\n")


def write_policy(folder: Path, config: PolicyConfig, write_files: Callable[[Path], None]) -> None:
    """Into a new or empty folder, or over a policy. The old files stay until the new ones are whole."""
    ours = _replaceable_files(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=STAGING) as name:
        staging = Path(name)
        write_files(staging)
        files = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        if foreign := [file for file in (*files, *_PREFERRED) if file not in ours and (folder / file).exists()]:
            raise PrismError(f"{folder / foreign[0]} is no part of the policy there; move it or choose another folder")
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            (staging / file).replace(folder / file)
    write_config(folder, config.model_copy(update={"files": tuple(files)}))
    for stale in ours - set(files):
        (folder / stale).unlink(missing_ok=True)


def _replaceable_files(folder: Path) -> set[str]:
    if (folder / CONFIG).exists() and run_of(folder) is None:
        return set(read_config(folder, whole=False).files)
    if (folder / CONFIG).exists() or (folder / "run.json").exists():
        raise PrismError(f"{folder} belongs to a training run, which will write there again; choose another folder")
    check_unused(folder)
    return set()


def save_preset(source: Location, name: str, preset: Preset) -> None:
    """Add or replace a named weighting in a saved policy."""
    check_preset_target(source, name)
    folder = locate(source)
    config = read_config(folder)
    config.coefficients(preset.weights, preset.gamma, preset.strength)
    write_config(folder, config.model_copy(update={"presets": {**config.presets, name: preset}}))


def save_strength(source: Location, strength: float) -> None:
    """Set the strength at which a saved policy decodes unless a request or a preset has its own."""
    check_local(source)
    folder = locate(source)
    config = read_config(folder)
    config.coefficients(strength=strength)
    write_config(folder, config.model_copy(update={"strength": strength}))


def check_preset_target(source: Location, name: str) -> None:
    if not name or "=" in name:
        raise PrismError(f"a preset's name must be non-empty and without '=', got {name!r}")
    check_local(source)


def check_local(source: Location) -> None:
    if not Path(source).expanduser().is_dir():
        raise PrismError(f"presets and the strength are saved in a local policy folder, and {str(source)!r} is not one")
