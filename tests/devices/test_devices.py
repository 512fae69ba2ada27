"""Runs `checks.py` on each accelerator that is at hand, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
@pytest.mark.parametrize("device", ["sim", "cuda"])
def test_everything_on_an_accelerator(device):
    if device == "sim" and "SKUNCERTAIN_DEVICES" not in os.environ:
        pytest.skip("SKUNCERTAIN_DEVICES is not set")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    checks = Path(__file__).with_name("checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    options = {"env": os.environ | {"DEVICE": device}, "cwd": checks.parents[2]}
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
