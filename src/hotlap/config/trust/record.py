"""Each user's record of the code, arguments and addresses that their own runs use.

It lies outside the run folders, which anyone may have written. An entry is an empty file, named by a hash of a run's id
and of one thing that the run uses. So the record shows no secret, and needs no lock.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

Entry = tuple[Any, ...]  # JSON values, such as ("encoder", "my_nets:Encoder")

_unwritten: set[str] = set()  # entries that hold for this process alone, because they could not be saved


def remember(run_id: str, entries: Iterable[Entry], needed: bool = True) -> None:
    """Add entries to the record. They are `needed` if the run would not open by itself without them."""
    if not (names := [_name(run_id, entry) for entry in entries]):
        return
    try:
        (folder := _folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in names:
            (folder / name).touch()
    except (OSError, RuntimeError) as error:  # the second is for a user who has no home
        _unwritten.update(names)
        logger.log(
            logging.WARNING if needed else logging.DEBUG,
            "This run can't be recorded as yours (%s), so eval, play and resume will ask you to name its code. "
            "XDG_STATE_HOME chooses another folder for the record.",
            error,
        )


def knows(run_id: str | None, entry: Entry) -> bool:
    if run_id is None:
        return False
    name = _name(run_id, entry)
    try:
        return name in _unwritten or (_folder() / name).exists()
    except (OSError, RuntimeError):
        return False


def _folder() -> Path:
    # The XDG specification says to ignore a relative path, which here could lead into someone else's folder.
    chosen = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / ".local/state") / "hotlap/trained"


def _name(run_id: str, entry: Entry) -> str:
    return hashlib.sha256(json.dumps([run_id, entry], sort_keys=True).encode()).hexdigest()
