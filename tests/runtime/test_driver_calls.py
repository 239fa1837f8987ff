import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.version.cuda is not None, reason="this torch may load the real driver")
def test_launches_against_a_fake_driver():
    scenarios = Path(__file__).with_name("fake_driver_scenarios.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", scenarios]
    # An exception inside a ctypes callback would otherwise only be printed.
    command += ["-W", "error::pytest.PytestUnraisableExceptionWarning"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
