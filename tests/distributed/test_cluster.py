"""Ray is started only inside a network namespace, so its tests are in cluster_cases.py, and this runs them there."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import hotlap
from hotlap.distributed import user_code

TESTS = Path(__file__).parents[1]


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the ray extra")
def test_on_ray(request):
    if sys.platform != "linux" or subprocess.run([TESTS / "loopback-only", "true"]).returncode:
        pytest.skip("can't make a network namespace with loopback alone, so Ray is not started")
    command = [TESTS / "loopback-only", sys.executable, "-m", "pytest", TESTS / "cluster_cases.py", "--tb=short"]
    assert subprocess.run(command + ["--all"] * request.config.getoption("--all"), timeout=1800).returncode == 0


def test_only_importable_code_is_sent_and_within_a_limit(monkeypatch, tmp_path):
    for name in ("own/env.py", "own/arms/__init__.py", "own/arms/arm.xml", "own/runs/a/x.py", "own/secrets.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("# ten long")
    monkeypatch.setattr(sys, "path", ["own", str(Path(pytest.__file__).parents[1])])
    user_code.copy_user_code(sent := tmp_path / "sent")
    files = {file.relative_to(sent).as_posix() for file in sent.rglob("*") if file.is_file()}
    assert files == {"env.py", "arms/__init__.py", "arms/arm.xml"}
    monkeypatch.setattr(user_code, "MAX_BYTES", 29)
    with pytest.raises(hotlap.ConfigError, match="Move large files"):
        user_code.copy_user_code(tmp_path / "again")
