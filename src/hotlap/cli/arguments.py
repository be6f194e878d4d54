"""What several commands share."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings to override.")]
Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="A recipe, gym:ID, batched:ID, atari:GAME, envpool:ID, package.module:factory or FILE.yaml.",
    ),
]
Checkpoint = Annotated[str, typer.Option(metavar="last|best|STEP", help="Which checkpoint to use.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@contextlib.contextmanager
def repeating_the_command() -> Iterator[None]:
    """When a run is not known to be the user's, show their own command with what it must also name."""
    from hotlap.config.trust.refusal import UntrustedRun

    try:
        yield
    except UntrustedRun as error:
        raise error.repeating(sys.argv[1:]) from None
