"""Resolve sibling packages to their folders in a checkout, and to exact versions in a release."""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        requires = list(self.config["requires"])
        for name in self.config["siblings"]:
            folder = Path(self.root).resolve().parent / f"prism-{name}"
            local = (folder / "pyproject.toml").is_file() and "PRISM_RELEASE" not in os.environ
            source = f" @ {folder.as_uri()}" if local else f"=={metadata['version']}"
            requires.append(f"prism-rl-{name}{source}")
        metadata["dependencies"] = requires
