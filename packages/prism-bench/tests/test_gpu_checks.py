"""`pytest -m gpu` runs these on a GPU. Without one, they show that the checks themselves are sound."""

import pytest
import torch

from prism_bench.gpu import SHAPE
from prism_bench.gpu_checks import CHECKS


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, which only `-m gpu` leaves visible")
@pytest.mark.parametrize("name", CHECKS)
def test_on_a_gpu(name):
    assert CHECKS[name].measure(torch.device("cuda"), SHAPE) <= CHECKS[name].limit


@pytest.mark.parametrize("name", [name for name, check in CHECKS.items() if check.runs_on_a_cpu])
def test_on_a_cpu(name):
    assert CHECKS[name].measure(torch.device("cpu"), "random-tiny") <= CHECKS[name].limit
