"""The documentation's examples run as they are written, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from servers import serve
from tiny import save_model

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"(?:this as\s+`([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def test_the_core_example():
    (code,) = [code for _, kind, code in BLOCK.findall((ROOT / "docs/method.md").read_text()) if kind == "python"]
    names = {}
    exec(code, names)
    assert names["first"][0] > names["second"][0]


@pytest.mark.parametrize("package", ["prism-core", "prism-rewards"])
def test_a_packages_readme(package):
    (code,) = [code for _, _, code in BLOCK.findall((ROOT / "packages" / package / "README.md").read_text())]
    exec(code, {})


def test_the_tutorial(tmp_path):
    """With a tiny model, unless TUTORIAL_REAL_MODEL is set."""
    text = (ROOT / "docs/tutorial.md").read_text()
    if not os.environ.get("TUTORIAL_REAL_MODEL"):
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", save_model(tmp_path / "tiny"))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed, url = {}, ""
    with ExitStack() as stack:
        for name, kind, code in BLOCK.findall(text):
            if name:
                (tmp_path / name).write_text(code.replace("http://127.0.0.1:8000", url))
            for line in code.splitlines() if kind == "bash" else []:
                words = shlex.split(line)
                if words[:2] == ["prism-infer", "serve"]:  # on a free port
                    url = stack.enter_context(serve(tmp_path / words[2])).url
                    continue
                done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
                print(f"$ {line}\n{done.stdout}")
                assert done.returncode == 0, done.stderr
                printed[words[1]] = done.stdout
    assert "Saved as a preset" in printed["tune"] and "prompt by prompt" in printed["eval"]
    assert printed["ask.py"].startswith("terse ") and "kl_per_token" in printed["distill"]
    assert printed["plain.py"].strip()


PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "packages/*/*.md") for page in ROOT.glob(pattern))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
