"""A row for each episode of an evaluation."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hotlap.config.overrides import MAX_DEPTH
from hotlap.config.redaction import dotted, shown_settings
from hotlap.errors import ConfigError
from hotlap.evaluation.scenarios import Scenario
from hotlap.evaluation.tally import Tally
from hotlap.store.experiments import require_outside_runs
from hotlap.store.files import prepare_output
from hotlap.store.folder import PathLike
from hotlap.store.metrics import renamed
from hotlap.store.spreadsheets import Cell

Row = dict[str, Cell]
OPTIONS = "options."
OWN_COLUMNS = ("run_seed", "episode", "seed", "return", "length", "success")


def episode_rows(tallies: Sequence[Tally], scenarios: Sequence[Scenario] | None) -> list[list[Row]]:
    """Return each tally's rows. An episode that began with no seed of its own has None in that cell."""
    shown: list[Row] = [{}] * len(tallies[0].returns) if scenarios is None else _shown(scenarios)
    tables = []
    for tally in tallies:
        names = dict.fromkeys(name for episode in tally.episodes for name in episode.metrics)
        rows = []
        for number, (options, episode) in enumerate(zip(shown, tally.episodes, strict=True)):
            row: Row = {"episode": number, "seed": episode.seed, **options}
            row |= {"return": episode.total, "length": _whole(episode.length)}
            row |= {"success": _whole(episode.success)} if tally.judges_success else {}
            metrics = {name: episode.metrics.get(name) for name in names}
            rows.append(row | renamed(metrics, {*OWN_COLUMNS, *options}, "env/"))
        tables.append(rows)
    return tables


def paired_rows(a: Sequence[Row], b: Sequence[Row]) -> list[Row]:
    """Lay two policies' rows of the same episodes side by side, with the difference of their returns."""
    rows = []
    for ours, theirs in zip(a, b, strict=True):
        names = list(ours)
        row = {name: ours[name] for name in names[: names.index("return")]}
        results = {
            f"{side}.{name}": value
            for side, own in (("a", ours), ("b", theirs))
            for name, value in own.items()
            if name not in row
        }
        rows.append(row | {"difference": ours["return"] - theirs["return"]} | results)  # type: ignore[operator]
    return rows


def prepare_table(path: Path, inputs: Iterable[PathLike]) -> None:
    """Refuse, before any episode, a path that can't be written or that would replace an input or a run's own file."""
    whole = path.resolve()
    if any(whole == Path(each).expanduser().resolve() for each in inputs) and path.is_file():
        raise ConfigError(f"{path} is an input of this evaluation. Write the rows to another file.")
    require_outside_runs(path)
    prepare_output(path)


def _shown(scenarios: Sequence[Scenario]) -> list[Row]:
    """Return a cell for each option of each episode, with what a report would hide of `env.*` settings hidden."""
    given = [dotted({"env": _plain(each.options or {}, MAX_DEPTH)}) for each in scenarios]
    rows: list[Row] = [{} for _ in scenarios]
    keys = dict.fromkeys(key for each in given for key in each)
    for key, (name, texts) in zip(keys, shown_settings(given).items(), strict=True):
        for row, options, text in zip(rows, given, texts, strict=True):
            value = options.get(key)
            is_number = isinstance(value, int | float) and text == json.dumps(value)
            row[OPTIONS + name.removeprefix("env.")] = value if is_number or value is None else text
    return rows


def _plain(value: Any, depth: int) -> Any:
    """Return the value in JSON's types. Any other object is known only by its class, as its text might hold secrets."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if depth and isinstance(value, Mapping):
        return {str(key): _plain(each, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
    if isinstance(value, Path):
        return str(value)
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _whole(number: float) -> int | float:
    return int(number) if number.is_integer() else number
