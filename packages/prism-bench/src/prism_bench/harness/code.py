"""Fingerprints of code: its syntax, without comments, layout or docstrings, and that of what it imports."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

_SIBLINGS = ("prism_core", "prism_rewards", "prism_infer", "prism_train")
_LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "peft",
    "accelerate",
    "numpy",
)  # those that the siblings compute with
_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef

Read = Callable[[Path], bytes]


def own_code(read: Read) -> str:
    """Of all that computes a cell. Planning and reporting are no part of it, so changing a table computes nothing."""
    folders = [Path(importlib.import_module(name).__path__[0]) for name in _SIBLINGS]
    syntax = [_parsed(read(file))[0] for folder in folders for file in sorted(folder.rglob("*.py"))]
    versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    return _digest([*syntax, *versions, code_of("prism_bench.harness.cells", read)])


def code_of(source: str, read: Read) -> str:
    """Of a module or a `file.py`, and of what it imports. Another installed library counts by its version."""
    script = [Path(source)] if source.endswith(".py") else []
    beside = [file.resolve().parent for file in script]  # a script may import its neighbours
    followed = ("prism_bench", "" if script else source.partition(".")[0])
    pending, seen, parts = script or _files_of(source, []), set(), set()
    while pending:
        if (file := pending.pop().resolve()) in seen or not file.is_file():
            continue
        seen.add(file)
        syntax, imports = _parsed(read(file))
        parts.add(syntax)
        for dots, module in imports:
            package = module.partition(".")[0]
            if dots:
                pending += _files_under(file.parents[dots - 1], module.split("."))
            elif package not in _SIBLINGS:
                found = _files_of(module, beside)
                if package in followed or not any("-packages" in str(path) for path in found):
                    pending += found
                else:
                    parts.update(_versions(package))
    return _digest(sorted(parts))


def _files_of(module: str, folders: Sequence[Path]) -> list[Path]:
    """Its own file and those of the packages that it is in, found without importing anything."""
    package, *inner = module.split(".")
    if package in sys.stdlib_module_names:
        return []
    roots = [folder / package for folder in folders]
    with suppress(ValueError):  # a module that was made at run time
        if spec := importlib.util.find_spec(package):
            roots += map(Path, spec.submodule_search_locations or [(spec.origin or "").removesuffix(".py")])
    return [file for root in roots for file in _files_under(root, inner)]


def _files_under(root: Path, names: Sequence[str]) -> list[Path]:
    stems = [root.joinpath(*names[:count]) for count in range(len(names) + 1)]
    return [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()]


@functools.cache
def _parsed(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """A digest of its syntax, and what it may import, each with its number of leading dots."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the cell that imports it will say so
        return _digest([repr(source)]), []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, ".".join(filter(None, (node.module, alias.name)))) for alias in node.names]
    return _digest([ast.dump(tree)]), imports


_distributions = functools.cache(importlib.metadata.packages_distributions)


@functools.cache
def _versions(package: str) -> list[str]:
    return [f"{name} {importlib.metadata.version(name)}" for name in _distributions().get(package, [])]


def _digest(parts: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
