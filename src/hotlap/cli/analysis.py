"""The commands that examine targets and runs."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli.arguments import Json, Overrides, Target, target_and_overrides
from hotlap.importing import quick_imports


def profile(
    target: Target = None,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(help="How long to measure each way of running.")] = 4.0,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace too.")] = None,
    as_json: Json = False,
) -> None:
    """Train for a few seconds, saving nothing, and say where the time goes and what would help."""
    with quick_imports(for_good=True):
        from hotlap.analysis import profiling
        from hotlap.config.overrides import parse_overrides

    target, overrides = target_and_overrides(target, overrides)
    with contextlib.redirect_stdout(sys.stderr):
        report = profiling.profile_target(target, parse_overrides(overrides), seconds, trace)
    print(json.dumps(vars(report)) if as_json else report)


def check(target: Target = None, overrides: Overrides = None) -> None:
    """Try an environment with random actions, and say what would spoil training. Exits with 1 if anything would."""
    with quick_imports(for_good=True):
        from hotlap.analysis.checking import check_target
        from hotlap.config.overrides import parse_overrides

    target, overrides = target_and_overrides(target, overrides)
    report = check_target(target, parse_overrides(overrides))
    print(report)
    raise typer.Exit(1 if report.findings else 0)


def report(
    runs: Annotated[list[str], typer.Argument(metavar="DIR...", help="Folders of runs, of seeds or of sweeps.")],
    output: Annotated[Path, typer.Option(metavar="FILE.html", help="Where to write it.")] = Path("report.html"),
    csv: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write a row for each run or trial.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Evaluate each run first, as `eval` does.")] = None,
) -> None:
    """Compare runs on one HTML page: scores with their intervals, curves over seeds, and the settings that differ."""
    with quick_imports(for_good=True):
        from hotlap.analysis.reports import reporting

    with contextlib.redirect_stdout(sys.stderr):
        written = reporting.report(runs, output=output, csv=csv, episodes=episodes)
    print(written)
