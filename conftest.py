import os
import tempfile

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads; subprocesses inherit this

os.environ["XDG_STATE_HOME"] = (_state := tempfile.TemporaryDirectory()).name  # where runs note the user's own rewards

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # the other tests' references are computed on a CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    from tiny import save_model

    return save_model(tmp_path_factory.mktemp("base"))
