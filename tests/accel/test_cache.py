"""The cache of built steps, in the places and states that users' machines leave it in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hotlap.accel import cache, inductor
from hotlap.accel.compiler import Compiler


@pytest.fixture
def double(monkeypatch, tmp_path):
    """Compiles one step as a new process would. Returns how often it has been built so far."""
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "my cache's" / "hotlap")
    build, built = inductor._build, []

    def build_once(graph, inputs, mode, folder):
        """Later builds are copies of the first, which takes seconds."""
        built.append(built[0] if built else build(graph, inputs, mode, folder).read_bytes())
        (library := tmp_path / f"{len(built)}.so").write_bytes(built[0])
        return library

    def run():
        compiler = Compiler("default")
        assert compiler(lambda values: (2 * values,))(torch.arange(3.0))[0].tolist() == [0, 2, 4]
        assert compiler.graphs == 1
        return len(built)

    monkeypatch.setattr(inductor, "_build", build_once)
    return run


def replace(path, content):
    """With a new file, as this process has the old one mapped."""
    path.unlink()
    path.write_bytes(content)


def test_damaged_files_are_built_again_in_a_folder_with_a_space(double):
    assert [double(), double()] == [1, 1]
    (library,), (note,) = (list(cache.folder().glob(pattern)) for pattern in ("*.so", "*.json"))
    whole = library.read_bytes()
    for builds, damaged in enumerate([whole[: len(whole) // 2], b"", whole[:4096] + bytes(64) + whole[4160:]], 2):
        replace(library, damaged)
        assert [double(), double()] == [builds, builds] and library.read_bytes() == whole
    written = note.read_bytes()
    replace(note, b"[]")
    assert double() == 4 and note.read_bytes() == written


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_only_the_next_start(double):
    cache.folder().parent.touch()  # a file in the folder's place stops root too
    assert [double(), double()] == [1, 2]


BUILD_TWO_STEPS = """
import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa
from hotlap.accel.compiler import Compiler
print([Compiler("default")(lambda values: (n * values,))(torch.ones(64))[0].sum().item() for n in (2, 3)])
print(pick_vec_isa())
"""


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["TMPDIR", "TORCHINDUCTOR_CACHE_DIR"])
def test_vectorised_steps_are_built_where_a_path_has_a_space(variable, tmp_path):
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    (folder := tmp_path / "Ann's files").mkdir()
    variables = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    variables |= {"XDG_CACHE_HOME": str(folder), variable: str(folder)}
    done = subprocess.run([sys.executable, "-c", BUILD_TWO_STEPS], env=variables, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[128.0, 192.0]", str(pick_vec_isa())], done.stderr
    assert len(list(folder.glob("hotlap/*.so"))) == 2


def test_the_caches_are_the_test_runs_own():
    from torch._inductor import codecache

    own = Path(os.environ["TMPDIR"])
    assert own == Path(os.environ["XDG_CACHE_HOME"]) != Path(os.environ["PYTEST_DEBUG_TEMPROOT"])
    for folder in (cache.folder(), codecache.cache_dir(), codecache._HEADER_DIR):
        assert Path(folder).is_relative_to(own)
