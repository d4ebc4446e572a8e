"""Knowing a local model by its weights, and finding it again when its project has moved."""

from collections.abc import Iterator
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open

from prism_infer.errors import PrismError, blame
from prism_infer.files import Location, same_place_near
from prism_infer.policy.config import PolicyConfig


def weights_fingerprint(model: Location) -> str | None:
    """Of every tensor in a folder, however they are split into files. None for a hub id, which has a commit."""
    if not Path(model).is_dir():
        return None
    with blame(f"cannot read the weights in {model}"):
        return xxhash.xxh3_64_hexdigest(repr(sorted(_tensor_digests(Path(model)))).encode())


def _tensor_digests(folder: Path) -> Iterator[tuple[str, str]]:
    for path in folder.glob("[!.]*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, xxhash.xxh3_64_hexdigest(file.get_tensor(name).reshape(-1).view(torch.uint8).numpy().data)


def find_base(config: PolicyConfig, folder: Path, given: Location | None = None) -> tuple[str, str | None]:
    """The model that the adapter in `folder` was trained on, and its revision. `given` is where the user says it is."""
    recorded, wanted = Path(config.base_model), config.base_fingerprint
    if given is not None and wanted and weights_fingerprint(given) not in (wanted, None):
        raise PrismError(f"{given} has other weights than the model that this policy was trained on")
    if given is not None:
        return str(given), None
    if wanted is None and (recorded.is_dir() or not recorded.is_absolute()):
        return config.base_model, config.base_revision
    for place in dict.fromkeys([recorded, *same_place_near(recorded, folder)]) if wanted else ():
        if (place / "config.json").is_file() and weights_fingerprint(place) == wanted:
            return str(place), None
    problem = "now has other weights" if recorded.is_dir() else "is gone"
    raise PrismError(
        f"this policy's base model, {recorded}, {problem}; say where the original is with base_model= or --base-model"
    )
