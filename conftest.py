import os
import shutil
import tempfile

import pytest
import torch

import samplewise as sw
from tests.s3 import s3, s3_port  # noqa: F401

# Before the tests copy the environment: the ledgers of their commands stay out of the user's home.
os.environ["XDG_STATE_HOME"] = _STATE = tempfile.mkdtemp(prefix="samplewise-state-")


@pytest.fixture(autouse=True)
def _fresh_process():
    """Each test starts seeded, on one CPU thread, as the processes that tests start do."""
    torch.set_num_threads(1)
    sw.setup(0, device="cpu")


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of tests' names. Packed ones hold the time, and all test processes must collect the same names."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the test processes end together."""
    slowest = ("test_check.py", "test_sharded.py", "test_splitting.py", "test_kill.py", "test_pretrained_examples.py")
    items.sort(key=lambda item: item.path.name not in slowest)


def pytest_unconfigure():
    shutil.rmtree(_STATE, ignore_errors=True)
