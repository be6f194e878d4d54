"""The kernels' other tests again, each time in a process that builds them in another way."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TEST_PATH

pytestmark = pytest.mark.slow

HERE = Path(__file__)
OTHERS = sorted(set(HERE.parent.glob("test_kernel_*.py")) - {HERE})


def require_passing(*arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-p", "no:cacheprovider", *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": TEST_PATH} | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:4000]


def library(name):
    path = subprocess.run(
        ["g++", f"-print-file-name={name}"], capture_output=True, text=True, check=True
    ).stdout.strip()
    if not Path(path).is_absolute():
        pytest.skip(f"needs {name}")
    return path


@pytest.mark.parametrize(
    "chosen",
    [OTHERS, [HERE.with_name("test_kernel_products.py"), "--all", "-k", "odd_sizes and not this"]],
    ids=["quick tests", "products for other CPUs"],
)
def test_under_the_address_and_undefined_behaviour_sanitisers(chosen):
    require_passing(
        *chosen,
        *("-p", "fenced_buffers"),
        CXX="g++ -fsanitize=address,undefined -fno-sanitize-recover=all",
        # The sanitiser must find the C++ library when it starts, or PyTorch's first exception would end the process.
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",
    )


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests have done this")
def test_with_avx2_alone():
    require_passing(*OTHERS, ATEN_CPU_CAPABILITY="avx2")


def test_with_portable_vectors():
    require_passing(*OTHERS, ATEN_CPU_CAPABILITY="default")
