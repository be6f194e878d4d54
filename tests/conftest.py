import logging
import subprocess
import sys

import pytest
import torch
from hypothesis import settings

from hotlap import cli
from hotlap.accel import inductor

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run the slow tests too, and build every traced step.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def _traced_steps_run_as_graphs(request, monkeypatch):
    """Tracing and rewriting take seconds, and the C++ compiler a minute or two."""
    if request.node.get_closest_marker("traced") and not request.config.getoption("--all"):
        monkeypatch.setattr(inductor, "shared_library", lambda graph, *_: torch.no_grad()(lambda given: graph(*given)))


@pytest.fixture(autouse=True, scope="session")
def _own_record(tmp_path_factory):
    """Training records its runs for the user. Processes that tests start inherit this place too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, which is quicker than starting one."""
    logger = logging.getLogger("hotlap")
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(cli.gc, "freeze", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["hotlap", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return subprocess.CompletedProcess(arguments, stop.value.code or 0, *capsys.readouterr())

    return run
