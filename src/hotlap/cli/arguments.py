"""What several commands share."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings to override.")]
Target = Annotated[
    str | None,
    typer.Argument(
        metavar="[TARGET]",
        help="A recipe, gym:ID, batched:ID, atari:GAME, envpool:ID, package.module:factory or FILE.yaml. "
        "With data=, bc and iql need none.",
    ),
]
Checkpoint = Annotated[str, typer.Option(metavar="last|best|STEP", help="Which checkpoint to use.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def target_and_overrides(target: str | None, overrides: list[str] | None) -> tuple[str | None, list[str]]:
    """Tell a target that was left out by the KEY=VALUE in its place. Only a YAML file's name could look like that."""
    if target is not None and re.match(r"[\w.]+=", target) and not target.lower().endswith((".yaml", ".yml")):
        return None, [target, *(overrides or ())]
    return target, overrides or []


@contextlib.contextmanager
def repeating_the_command() -> Iterator[None]:
    """When a run is not known to be the user's, show their own command with what it must also name."""
    from hotlap.config.trust.refusal import UntrustedRun

    try:
        yield
    except UntrustedRun as error:
        raise error.repeating(sys.argv[1:]) from None
