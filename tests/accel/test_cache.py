"""The cache of built steps, in the places and states that users' machines leave it in."""

import pytest
import torch

from hotlap.accel import inductor, libraries
from hotlap.accel.compiler import Compiler


@pytest.fixture
def double(monkeypatch, tmp_path):
    """Compiles one step as a new process would. Returns how often it has been built so far."""
    monkeypatch.setattr(libraries, "cache_folder", lambda: tmp_path / "my cache's" / "hotlap")
    monkeypatch.setattr(inductor, "torch_compile", lambda *_: pytest.fail("no library was built"))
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
    (library,), (note,) = (list(libraries.cache_folder().glob(pattern)) for pattern in ("*.so", "*.json"))
    whole = library.read_bytes()
    for builds, damaged in enumerate([whole[: len(whole) // 2], b"", whole[:4096] + bytes(64) + whole[4160:]], 2):
        replace(library, damaged)
        assert [double(), double()] == [builds, builds] and library.read_bytes() == whole
    written = note.read_bytes()
    replace(note, b"[]")
    assert double() == 4 and note.read_bytes() == written


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_only_the_next_start(double):
    libraries.cache_folder().parent.touch()  # a file in the folder's place stops root too
    assert [double(), double()] == [1, 2]
