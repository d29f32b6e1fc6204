import warnings
from contextlib import contextmanager

import pytest
import torch


@pytest.fixture
def counting_waits():
    """`with counting_waits() as waits:` lists the file and line of each wait for the card."""

    @contextmanager
    def counting():
        waits = []
        with warnings.catch_warnings(record=True, action="always") as heard:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [(w.filename, w.lineno) for w in heard if "a synchronizing" in str(w.message)]

    return counting
