"""The commands that use a trained policy."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli.arguments import Checkpoint, Json, Overrides, Run, repeating_the_command
from hotlap.errors import ConfigError
from hotlap.importing import quick_imports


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
    with contextlib.redirect_stdout(sys.stderr), repeating_the_command():
        results = evaluate_run(run, None, {"episodes": episodes} | parse_overrides(overrides or ()), checkpoint)
    print(json.dumps(results) if as_json else "\n".join(f"{name:<16}{value:.5g}" for name, value in results.items()))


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
    with repeating_the_command():
        play_run(run, None, values, checkpoint, video, log)
    if video:
        print(video)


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
