import logging
import subprocess
import sys

import pytest
from hypothesis import settings

from hotlap import cli

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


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
