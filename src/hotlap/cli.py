"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import contextlib
import errno
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from hotlap.errors import ConfigError, HotlapError, RunError
from hotlap.importing import quick_imports

UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)

app = typer.Typer(
    help="Train reinforcement-learning policies, fast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings to override.")]
Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help="A recipe, gym:ID, batched:ID, envpool:ID, package.module:factory or FILE.yaml."
    ),
]
Checkpoint = Annotated[str, typer.Option(metavar="last|best", help="Which checkpoint to use.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command("list")
def list_recipes() -> None:
    """List the recipes."""
    with quick_imports(for_good=True):
        from hotlap.config.recipes import load_recipe, recipe_names

    for name in recipe_names():
        print(f"{name:<18}{load_recipe(name).description}")


@app.command()
def train(target: Target, overrides: Overrides = None) -> None:
    """Train a policy, for example: hotlap train gym:CartPole-v1 steps=1e5 algo.lr=3e-4 out=runs/cartpole"""
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.training.display import Display
        from hotlap.training.running import start_run

    start_run(target, parse_overrides(overrides or ()), Display(sys.stdout))


@app.command()
def resume(run: Run, overrides: Overrides = None) -> None:
    """Continue a run from its last checkpoint. steps=N sets a new total."""
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.training.display import Display
        from hotlap.training.running import continue_run

    with _repeating_the_command():
        continue_run(run, None, parse_overrides(overrides or ()), Display(sys.stdout))


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(help="How many episodes to play.")] = 100,
    checkpoint: Checkpoint = "last",
    as_json: Json = False,
) -> None:
    """Score a run's deterministic policy. It takes seed=N, opponent=X, target=X and env.KEY=VALUE."""
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.evaluation.scoring import evaluate_run

    # Whatever an environment prints stays out of the result.
    with contextlib.redirect_stdout(sys.stderr), _repeating_the_command():
        results = evaluate_run(run, None, {"episodes": episodes} | parse_overrides(overrides or ()), checkpoint)
    print(json.dumps(results) if as_json else "\n".join(f"{name:<16}{value:.5g}" for name, value in results.items()))


@app.command()
def play(
    run: Run,
    overrides: Overrides = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an .mp4 or .gif instead.")] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Save mahjong as an MJAI log.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Default: no end in a window, otherwise one.")] = None,
    checkpoint: Checkpoint = "last",
) -> None:
    """Watch a run's policy in a window, or mahjong in the terminal. It takes the settings that eval does."""
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.evaluation.playback import play_run

    values = ({} if episodes is None else {"episodes": episodes}) | parse_overrides(overrides or ())
    with _repeating_the_command():
        play_run(run, None, values, checkpoint, video, log)
    if video:
        print(video)


@app.command()
def export(
    run: Run,
    encoder: Annotated[str | None, typer.Argument(metavar="model.encoder=MODULE:CLASS", help="A run's own.")] = None,
    format: Annotated[str, typer.Option(metavar="onnx|pt2|torchscript", help="The kind of file.")] = "onnx",
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: in the run folder.")] = None,
    checkpoint: Checkpoint = "last",
) -> None:
    """Write the policy as a file that runs without hotlap, after checking it."""
    with quick_imports(for_good=True):
        from hotlap.config.modules import take_modules
        from hotlap.config.overrides import parse_overrides
        from hotlap.deploy import exporting

    values = parse_overrides([encoder] if encoder else [])
    modules = take_modules(values)
    if values:
        raise ConfigError(f"export takes no setting but model.encoder=package.module:Class, unlike '{encoder}'.")
    print(exporting.export(run, format, output, checkpoint=checkpoint, modules=modules))


@app.command()
def profile(
    target: Target,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(help="How long to measure each way of running.")] = 4.0,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace too.")] = None,
    as_json: Json = False,
) -> None:
    """Train for a few seconds, saving nothing, and say where the time goes and what would help."""
    with quick_imports(for_good=True):
        from hotlap.analysis import profiling
        from hotlap.config.overrides import parse_overrides

    with contextlib.redirect_stdout(sys.stderr):
        report = profiling.profile_target(target, parse_overrides(overrides or ()), seconds, trace)
    print(json.dumps(vars(report)) if as_json else report)


@app.command()
def check(target: Target, overrides: Overrides = None) -> None:
    """Try an environment with random actions, and say what would spoil training. Exits with 1 if anything would."""
    with quick_imports(for_good=True):
        from hotlap.analysis.checking import check_target
        from hotlap.config.overrides import parse_overrides

    report = check_target(target, parse_overrides(overrides or ()))
    print(report)
    raise typer.Exit(1 if report.findings else 0)


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")],
    output: Annotated[Path, typer.Option(metavar="FILE.html", help="Where to write it.")] = Path("report.html"),
    episodes: Annotated[int | None, typer.Option(help="Evaluate each run first, as `eval` does.")] = None,
) -> None:
    """Compare runs on one HTML page: curves over seeds, throughput, evaluations and the settings that differ."""
    with quick_imports(for_good=True):
        from hotlap.analysis.reports import reporting

    with contextlib.redirect_stdout(sys.stderr):
        written = reporting.report(runs, output=output, episodes=episodes)
    print(written)


@contextlib.contextmanager
def _repeating_the_command() -> Iterator[None]:
    """When a run is not known to be the user's, show their own command with what it must also name."""
    from hotlap.config.trust.refusal import UntrustedRun

    try:
        yield
    except UntrustedRun as error:
        raise error.repeating(sys.argv[1:]) from None


def _tell(message: str) -> None:
    """Print a message with its control characters escaped, as it may quote someone else's file."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], message)
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(text, file=sys.stderr)  # which is looked up each time, as the live display replaces it


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(f"Warning: {record.getMessage()}")


def _run_command() -> None:
    """Run the command, and report a full disk or a read-only folder as one error, wherever it was met."""
    try:
        try:
            app(prog_name="hotlap")
        except SystemExit as end:
            if not end.code and sys.argv[1:2] not in (["train"], ["resume"]):  # whose progress is not their result
                with contextlib.suppress(BrokenPipeError):
                    print(end="", flush=True)
            raise
    except OSError as error:
        # tempfile gives up with the second, after trying to write in each of its folders.
        if error.errno not in UNWRITABLE and "No usable temporary directory" not in str(error):
            raise
        raise RunError(f"{error.strerror}{f': {error.filename}' if error.filename else ''}.") from None


def _drop_unwritable_output() -> None:
    """Discard output that can't be written. Python would try again on its way out, and change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream is not None:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main() -> None:
    logger = logging.getLogger("hotlap")
    logger.addHandler(_WarningPrinter(logging.WARNING))
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for names that it can't encode
    try:
        _run_command()
    except HotlapError as error:
        _tell(f"Error: {error}")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    finally:
        _drop_unwritable_output()
