"""The commands that use a trained policy."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli.arguments import Checkpoint, Json, Overrides, Run, repeating_the_command
from hotlap.errors import ConfigError, require_extra
from hotlap.importing import quick_imports

POLICY_HELP = "A run, a folder of seeds, a sweep, an exported file, or a baseline as package.module:function."


def evaluate(
    run: Annotated[str, typer.Argument(metavar="RUN", help=POLICY_HELP)],
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(help="How many to play. Default: those listed, or 100.")] = None,
    checkpoint: Checkpoint = "last",
    against: Annotated[str | None, typer.Option(metavar="OTHER", help="Compare with this, episode by episode.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row for each episode.")] = None,
    duplicate: Annotated[bool, typer.Option("--duplicate", help="In a game, play each deal from every seat.")] = False,
    as_json: Json = False,
) -> None:
    """Score a deterministic policy. It takes seed=N, opponent=X, target=X and env.KEY=VALUE.

    To choose the episodes, give seeds=1,2,3, and reset options as options='[{level: 1}, ...]' or options=FILE.yaml.
    """
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.evaluation.evaluating import evaluate_policies
        from hotlap.evaluation.results import as_text
        from hotlap.evaluation.scenarios import parse_options

    # Options go to the environment just as they are, while a setting's key would be split at its dots.
    options = {each.removeprefix("options=") for each in overrides or () if each.startswith("options=")}
    if len(options) > 1:
        raise ConfigError("'options' is given twice, with different values. Keep one.")
    values = parse_overrides(each for each in overrides or () if not each.startswith("options="))
    if episodes is not None and values.setdefault("episodes", episodes) != episodes:
        raise ConfigError("'episodes' is given twice, with different values. Keep one.")
    if options:
        values["options"] = parse_options(*options)
    # Whatever an environment prints stays out of the result.
    with contextlib.redirect_stdout(sys.stderr), repeating_the_command():
        policies = [run] if against is None else [run, against]
        results = evaluate_policies(policies, None, values, checkpoint, csv=csv, duplicate=duplicate)
    print(json.dumps(results) if as_json else as_text(results))


def play(
    run: Run,
    overrides: Overrides = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an .mp4 or .gif instead.")] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Save mahjong as an MJAI log.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Default: no end in a window, otherwise one.")] = None,
    checkpoint: Checkpoint = "last",
) -> None:
    """Watch a run's policy in a window, or mahjong in the terminal. It takes eval's settings, but no lists."""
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
    overrides: Overrides = None,
    format: Annotated[str, typer.Option(metavar="NAME", help="onnx, pt2, torchscript or unitree.")] = "onnx",
    output: Annotated[Path | None, typer.Option(metavar="PATH", help="Default: in the run folder.")] = None,
    checkpoint: Checkpoint = "last",
) -> None:
    """Write the policy as a file that runs without hotlap, or as a Unitree robot's bundle, after checking it.

    It takes model.encoder=MODULE:CLASS for a run's own, and env.KEY=VALUE for what a policy is conditioned on.
    """
    with quick_imports(for_good=True):
        from hotlap.config.modules import take_modules
        from hotlap.config.overrides import parse_overrides
        from hotlap.deploy import exporting

    values = parse_overrides(overrides or ())
    modules = take_modules(values)
    if not isinstance(env := values.pop("env", {}), dict) or values:
        other = next(iter(values), "env")
        raise ConfigError(
            f"export takes no setting but model.encoder=package.module:Class and env.KEY, unlike '{other}'."
        )
    print(exporting.export(run, format, output, checkpoint=checkpoint, modules=modules, env=env))


def mjai(
    run: Run,
    seat: Annotated[int | None, typer.Option(min=0, max=3, metavar="N", help="Default: start_game's id.")] = None,
    checkpoint: Checkpoint = "last",
) -> None:
    """Play mahjong with a run's policy, by the MJAI protocol on standard input and output."""
    require_extra("mahjong", "riichienv")
    with quick_imports(for_good=True):
        from hotlap.tasks.mahjong.mjai.bot import serve

    serve(run, seat, checkpoint, sys.stdin.buffer, lambda reply: print(reply, flush=True))
