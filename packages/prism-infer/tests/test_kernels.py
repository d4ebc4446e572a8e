"""What can be shown of the GPU's path without one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from prism_infer.engine.paged_runner import Shortcuts
from prism_infer.engine.shortcuts import working

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def interpreted():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(tiny.__file__).parent)}
    script = Path(__file__).with_name("interpreted.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stderr}


def test_the_kernel_equals_the_reference_on_ragged_batches(interpreted):
    print(interpreted["gaps"])
    assert interpreted["gaps"]["float32"] < 1e-5 and interpreted["gaps"]["float16"] < 5e-3


def test_replayed_passes_follow_refreshed_weights(interpreted):
    assert interpreted["gaps"]["gemma2"] < 1e-4 and interpreted["gaps"]["blend"] < 1e-4


def test_graphs_that_differ_are_named_and_left_out(interpreted):
    assert interpreted["kept"] == [True, True, None] and "without CUDA graphs" in interpreted["log"]


def test_a_kernel_that_cannot_run_leaves_the_torch_path(caplog):
    assert working(tiny.make_policy(), Shortcuts(lean=True, kernel=True)) == Shortcuts(lean=True)
    assert "without the Triton attention kernel" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "key_heads", "group", "size", "cap"),
    [("bf16", 2, 8, 128, None), ("bf16", 4, 2, 256, 50.0), ("fp32", 2, 7, 64, None)],
)
def test_the_kernels_compile_for_sm_90(dtype, key_heads, group, size, cap, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from prism_infer.engine import kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = dict.fromkeys(["query_ptr", "entries_ptr", "merged_ptr", "sinks_ptr"], f"*{dtype}")
    types |= {"outputs_ptr": "*fp32", "sums_ptr": "*fp32", "scale": "fp32"}
    fixed = kernels.constants(key_heads, group, size, cap) | {"MOST": 2 * kernels.MAX_SPLITS, "SINKS": 8 if cap else 0}
    for kernel in (kernels.attend_tile, kernels.merge_pieces):
        signature = {
            name: "constexpr" if name in fixed else types.get(name, "*i64" if name.endswith("_ptr") else "i32")
            for name in kernel.arg_names
        }
        source = ASTSource(kernel, signature, {name: fixed[name] for name in fixed if name in signature})
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options={"num_stages": 2})
        assert compiled.asm["cubin"] and compiled.metadata.shared <= 227 * 1024  # what an H100's block may have
