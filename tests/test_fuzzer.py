"""A short run of the fuzzer, without sanitizers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]


def test_every_target_accepts_some_inputs_refuses_others_and_finds_nothing():
    command, environment = (
        [sys.executable, "-m", "fuzz", "--share", "0.01"],
        os.environ | {"PYTHONPATH": "tests:tests/kernels:tests/engines/llamacpp"},
    )
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    busy = re.findall(r"^(\w+) +[\d,]+ +[1-9][\d,]* +[1-9][\d,]* +0 ", done.stdout, re.MULTILINE)
    busy += re.findall(r"^(codes) +[\d,]+ +[1-9][\d,]* +0 +0 ", done.stdout, re.MULTILINE)  # Any bytes are valid codes.
    assert set(busy) == {path.stem for path in (ROOT / "fuzz" / "targets").glob("[!_]*.py")}, done.stdout
