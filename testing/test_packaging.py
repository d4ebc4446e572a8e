"""Each package declares the libraries that it imports, and the names that it offers exist."""

import ast
import functools
import importlib
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch

PACKAGES = sorted(Path(__file__).parent.parent.glob("packages/prism-*"))
providers = functools.cache(packages_distributions)


def canonical(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imported(folder):
    nodes = [node for file in folder.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_every_imported_library_is_declared(package):
    settings = tomllib.loads((package / "pyproject.toml").read_text())
    project = settings["project"]
    hook = settings["tool"]["hatch"].get("metadata", {}).get("hooks", {}).get("custom", {})
    extras = [name for names in project.get("optional-dependencies", {}).values() for name in names]
    declared = set(map(canonical, [*project.get("dependencies", []), *hook.get("requires", []), *extras]))
    ours = {package.name.replace("-", "_"), *(f"prism_{name}" for name in hook.get("siblings", []))}
    libraries = imported(package / "src") - ours
    assert libraries
    assert {name for name in libraries if not declared & set(map(canonical, providers().get(name, [])))} == set()


@pytest.mark.parametrize("name", ["prism_infer", "prism_infer.internal", "prism_train", "prism_train.internal"])
def test_every_lazy_name_resolves(name):
    module = importlib.import_module(name)
    assert module.__all__ and all(getattr(module, offered) is not None for offered in module.__all__)


def test_the_private_torch_names_that_decoding_on_a_cpu_uses():
    """They are why prism-infer has an upper bound on torch. Every test of the engine calls the fused attention."""
    assert isinstance(torch.cpu._is_avx512_bf16_supported(), bool)
    weight, inputs = torch.randn(8, 4), torch.randn(3, 4)
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        torch.testing.assert_close(
            torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], ""), inputs @ weight.T
        )
