"""The hardware and software behind a measurement, and peak memory."""

import ctypes
import os
import platform
import re
import sys
from pathlib import Path

import torch
import transformers


def describe() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    gpus = (
        f", {torch.cuda.device_count()} × {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ", no GPU"
    )
    return (
        f"{os.cpu_count()} cores of {found[1] if found else platform.machine()}{gpus}; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_gb(device: torch.device) -> float:
    """Allocated on a GPU; resident for the whole process on a Linux CPU; NaN elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if sys.platform == "linux" else None
    return int(found[1]) * 1024 / 1e9 if found else float("nan")


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
