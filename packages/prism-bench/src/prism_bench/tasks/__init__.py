"""Loaders for the paper's data sets. Each reads the public copy by default, or a local file or folder as `source`."""

from prism_bench.tasks.bfcl import bfcl
from prism_bench.tasks.safety import alpaca, hh_rlhf, pku_saferlhf
from prism_bench.tasks.science import arc_easy, gpqa, scienceqa, sciknoweval
from prism_bench.tasks.tools import toolrl

__all__ = ["alpaca", "arc_easy", "bfcl", "gpqa", "hh_rlhf", "pku_saferlhf", "scienceqa", "sciknoweval", "toolrl"]
