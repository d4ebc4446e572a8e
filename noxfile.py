"""`nox --list` shows the sessions. Arguments after `--` go to the session's command."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"  # uv would fetch the CUDA build of torch on any machine
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "build", "tutorial", "tests"]

TORCH = "torch==2.13.0"
PACKAGES = [f"packages/prism-{name}" for name in ("core", "rewards", "infer", "train", "bench")]
LINT_TOOLS = ["ruff~=0.17.8", "mypy~=2.5.0", "import-linter~=2.18", "types-PyYAML"]
TEST_TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "openai", "httpx", "playwright", "math-verify"]
TEST_TOOLS += ["langchain-openai"]
TEST_EXTRAS = {"infer": "[serve,gguf,gpu]", "train": "[deepspeed,tensorboard,wandb]", "bench": "[trl]"}
RELEASE = {"PRISM_RELEASE": "1"}  # siblings by version, which lets pip take them all in one command
INSTALLED = {  # what must import after each package's line in the README
    "core": "from prism_core import *",
    "rewards": "from prism_rewards import *",
    "infer": "from prism_infer import *; import prism_infer.serving.server",
    "train": "from prism_train import *",
    "bench": "import prism_bench.benchmark, prism_bench.demo, prism_infer.serving.server",
}


def has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode


def install_torch(session: nox.Session, pip_install: Callable[..., object]) -> None:
    """The CPU build where there is no GPU, which spares several gigabytes."""
    if sys.platform != "linux" or has_gpu():
        return
    for index in ([], ["--index-url", "https://download.pytorch.org/whl/cpu"]):
        try:
            pip_install("--no-deps", f"{TORCH}+cpu", *index)
            return
        except nox.command.CommandFailed:
            continue
    session.warn("Found no CPU build of torch; installing the CUDA build.")


def install(
    session: nox.Session, *tools: str, extras: dict[str, str] | None = None, packages: Sequence[str] = PACKAGES
) -> None:
    install_torch(session, session.install)
    extras = extras or {"infer": "[serve]"}
    editable = [part for path in packages for part in ("-e", path + extras.get(path.rpartition("-")[2], ""))]
    session.install(TORCH, *editable, *tools, env=RELEASE)


@nox.session
def demo(session: nox.Session) -> None:
    """Train a small model and move its trade-off."""
    install(session)
    session.run("prism-bench", "demo", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Write the paper's tables and figures to runs/bench/."""
    install(session, extras={"train": "[deepspeed]"} if has_gpu() else None)
    session.run("prism-bench", "run", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """Check and time the GPU paths."""
    if not has_gpu():
        session.skip("no GPU")
    install(session, extras={"bench": "[trl]"})
    session.run("prism-bench", "gpu", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run every package's tests."""
    install(session, *TEST_TOOLS, extras=TEST_EXTRAS)
    workers = str(min(4, os.cpu_count() or 1))
    session.run("pytest", "-n", workers, "--dist", "loadfile", *session.posargs)


@nox.session
def tutorial(session: nox.Session) -> None:
    """Run the tutorial with what its reader installs, which leaves prism-bench out."""
    packages = [path for path in PACKAGES if not path.endswith("bench")]
    install(session, "pytest", "pytest-timeout", "hypothesis", "openai", "httpx", packages=packages)
    session.run("python", "-c", "import importlib.util; assert not importlib.util.find_spec('prism_bench')")
    session.run("pytest", "testing/test_docs.py::test_the_tutorial", *session.posargs)


@nox.session
def engines(session: nox.Session) -> None:
    """Run the demo's blend in Ollama, llama.cpp and transformers 4. Give its folder, or it trains one."""
    if not shutil.which("micromamba"):
        session.error("this session installs Ollama and llama.cpp with micromamba; put it on PATH")
    install(session, "pytest", "pytest-timeout", "hypothesis", "httpx", "openai", extras={"infer": "[gguf]"})
    tools = Path(session.virtualenv.location, "tools").resolve()
    for program in ("ollama", "llama.cpp"):  # apart, since Ollama crashes on llama.cpp's libraries
        if not (tools / program).exists():
            create = ["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            session.run("micromamba", *create, "--prefix", str(tools / program), f"{program}=*=cpu*", external=True)
    older = ["python", "-m", "pip", "--python", str(tools / "transformers-4/bin/python"), "install", "--quiet"]
    session.run("python", "-m", "venv", "--without-pip", str(tools / "transformers-4"))
    install_torch(session, lambda *arguments: session.run(*older, *arguments))
    session.run(*older, TORCH, "transformers~=4.57", "peft~=0.18.0")
    (policy,) = session.posargs or ["runs/demo-blend"]
    if not Path(policy).exists() and not session.posargs:
        session.run("prism-bench", "demo", "--methods", "blend")
    settings = {"ENGINE_TOOLS": str(tools), "ENGINE_POLICY": str(Path(policy).resolve())}
    session.run("pytest", "-s", "testing/test_other_engines.py", env=settings)


@nox.session
def installs(session: nox.Session) -> None:
    """Run each line of the README's install table in a new environment, on a clone of the last commit."""
    table = Path("README.md").read_text().partition("## Install")[2].partition("\n## ")[0]
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch, "clone")
        session.run("git", "clone", "--quiet", ".", str(clone), external=True)
        for index, line in enumerate(re.findall(r"`pip install ([^`]+)`", table)):
            python = str(Path(scratch, str(index), "bin/python"))
            pip = ["python", "-m", "pip", "--python", python, "install", "--quiet"]
            session.run("python", "-m", "venv", "--without-pip", str(Path(scratch, str(index))))
            if "prism-rewards" not in line:
                install_torch(session, functools.partial(session.run, *pip))
            with session.chdir(clone):
                session.run(*pip, *shlex.split(line.replace("<repository URL>", f"file://localhost{clone}")))
            package = re.findall(r"packages/prism-(\w+)", line)[0]
            with session.chdir(scratch):
                session.run(python, "-I", "-c", INSTALLED[package], external=True)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the imports between packages."""
    install(session, *LINT_TOOLS)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def build(session: nox.Session) -> None:
    """Build wheels into dist/, with no path of this machine in them."""
    session.install("build")
    with tempfile.TemporaryDirectory() as staging:
        for path in PACKAGES:
            session.run("python", "-m", "build", "--outdir", staging, path, env=RELEASE, silent=True)
        for wheel in Path(staging).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                if any(b"file:" in archive.read(name) for name in archive.namelist() if name.endswith("METADATA")):
                    session.error(f"{wheel.name} depends on a local path")
        shutil.copytree(staging, "dist", dirs_exist_ok=True)
