import gc
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from hotlap import cli
from hotlap.accel.compiler import STRICT_VARIABLE
from hotlap.accel.hardware import EAGER_VARIABLE

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


# Parallel workers start with these files, so that neither ends on a long one while the other is idle. The first also
# fills Numba's cache long before the other tests of driving start, which would otherwise compile the same at once.
LONGEST = ["test_driving", "test_workers", "test_cluster", "test_compile", "test_docs", "test_examples", "test_export"]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run the slow tests too, and build every traced step.")
    parser.addoption("--kernels", action="store_true", help="Let compile=auto compile, as it does for users.")
    parser.addoption("--compile-cache", metavar="DIR", help="Keep what is compiled here, for the next run of tests.")


def pytest_configure(config):
    """Forbid the compiler's fallbacks, and give the run its own caches. Workers and child processes inherit both."""
    if hasattr(config, "workerinput"):
        return
    patch, usual = pytest.MonkeyPatch(), tempfile.gettempdir()
    config.add_cleanup(patch.undo)
    patch.setenv(STRICT_VARIABLE, "1")
    if not config.getoption("--kernels"):  # Most tests train for less time than a build takes.
        patch.setenv(EAGER_VARIABLE, "1")
    if folder := config.getoption("--compile-cache"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    else:
        temporary = tempfile.TemporaryDirectory(prefix="tests-", ignore_cleanup_errors=True)
        config.add_cleanup(temporary.cleanup)
        folder = temporary.name
    # Without these, hotlap's cache follows XDG_CACHE_HOME, and so does Numba's if it can't lie beside the source.
    # Inductor's follows TMPDIR, which is also the only way to move its precompiled headers.
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"):
        patch.delenv(name, raising=False)
    for name in ("XDG_CACHE_HOME", "TMPDIR"):
        patch.setenv(name, str(Path(folder).absolute()))
    patch.setattr(tempfile, "tempdir", None)
    # The folders of failed tests should outlast the run, and the paths of Ray's sockets must stay short.
    for name in ("PYTEST_DEBUG_TEMPROOT", "RAY_TMPDIR"):
        patch.setenv(name, os.environ.get(name, usual))


@pytest.fixture
def fallback_allowed(monkeypatch):
    """Let a step that fails to compile fall back, as it does for users. Only tests of the fallback ask for this."""
    monkeypatch.delenv(STRICT_VARIABLE)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports many objects that last, which the garbage collector would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def _traced_steps_run_as_graphs(request, monkeypatch):
    """Tracing and rewriting take seconds, and the C++ compiler a minute or two."""
    if request.node.get_closest_marker("traced") and not request.config.getoption("--all"):
        monkeypatch.setattr("hotlap.accel.inductor.shared_library", _interpreted)


def _interpreted(graph, *_):
    return torch.no_grad()(lambda given: graph(*given))


@pytest.fixture(autouse=True, scope="session")
def _own_record(tmp_path_factory):
    """Training records its runs for the user. Processes that tests start inherit this place too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut would show the difference. Processes that tests start still wait, as users' do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, which is quicker than starting one."""
    logger = logging.getLogger("hotlap")
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["hotlap", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return subprocess.CompletedProcess(arguments, stop.value.code or 0, *capsys.readouterr())

    return run
