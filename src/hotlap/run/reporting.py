"""`hotlap report`: runs side by side, on one page that needs nothing else."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from hotlap.errors import ConfigError
from hotlap.run import charts
from hotlap.run.agent import load_trusting_config
from hotlap.run.evaluation import Trial, run_trial
from hotlap.run.files import prepare_output, written_atomically
from hotlap.run.folder import METRICS, PathLike, RunFolder
from hotlap.settings import validate

MAX_RUNS = 500
LEADING = (
    ("Training return", "step", "return_mean"),
    ("Training return", "seconds", "return_mean"),
    ("Evaluation return", "step", "eval_return_mean"),
    ("Steps per second", "step", "steps_per_second"),
)
UNCHARTED = ("step", "seconds", "compile_seconds", "episodes", "updates")


@dataclass(frozen=True)
class Entry:
    """One run, of hotlap or of anything else that has such a log."""

    name: str
    settings: Mapping[str, Any]  # by dotted key
    log: charts.Log
    evaluation: Mapping[str, float | None] = field(default_factory=dict)


def report(runs: Sequence[PathLike], output: Path, episodes: int | None = None) -> Path:
    """With `episodes`, each run is evaluated, which imports its target. Otherwise its last logged evaluation counts."""
    if len(runs) > MAX_RUNS:
        raise ConfigError(f"A report takes up to {MAX_RUNS} runs, not {len(runs)}.")
    folders = list({folder.path.resolve(): folder for folder in map(RunFolder.open, runs)}.values())
    if output.suffix.lower() not in (".html", ".htm") or any(folder.owns(output) for folder in folders):
        raise ConfigError(f"A report's name ends in .html and is not among a run's own files, unlike '{output}'.")
    trial = None if episodes is None else validate(Trial, {"episodes": episodes})
    prepare_output(output)
    write_page([read_entry(folder, trial) for folder in folders], output)
    return output


def read_entry(folder: RunFolder, trial: Trial | None = None) -> Entry:
    settings, log = (
        _dotted(folder.read_config().model_dump(mode="json", warnings=False)),
        _read_log(folder.path / METRICS),
    )
    last: dict[str, Any] = next((line for line in reversed(log) if "eval_return_mean" in line), {})
    evaluation = {name.removeprefix("eval_"): value for name, value in last.items() if name.startswith("eval_")}
    if trial is not None:
        evaluation = {**run_trial(load_trusting_config(folder.path, "last", None), None, trial)}
    return Entry(str(folder.path), settings, log, evaluation)


def write_page(entries: Sequence[Entry], output: Path) -> None:
    by_settings: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_settings[json.dumps({**entry.settings, "seed": None}, sort_keys=True)].append(entry)
    groups = list(by_settings.values())
    logs = [[entry.log for entry in group] for group in groups]
    keys = [key for key in dict.fromkeys(key for entry in entries for key in entry.settings) if key != "seed"]
    settings = {key: [_shown(group[0].settings.get(key, "")) for group in groups] for key in keys}
    differing = {key: values for key, values in settings.items() if len(set(values)) > 1}
    names = dict.fromkeys(name for entry in entries for line in entry.log for name in line)
    others = [name for name in names if name not in (*UNCHARTED, *(each[2] for each in LEADING))]

    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    pages.filters["number"] = _number
    page = pages.from_string((files("hotlap.run") / "report.html").read_text("utf-8")).render(
        groups=groups,
        labels=[_label(group, number, differing) for number, group in enumerate(groups)],
        leading=[each for title, x, y in LEADING if (each := charts.chart(title, logs, x, y))],
        others=[each for name in others if (each := charts.chart(name, logs, "step", name))],
        differing=differing,
        shared={key: values[:1] for key, values in settings.items() if key not in differing},
        scores=list(dict.fromkeys(name for entry in entries for name in entry.evaluation)),
        totals=_totals,
        frame=charts,
    )
    with written_atomically(output) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _read_log(path: Path) -> list[dict[str, Any]]:
    """A last line with no end is still being written."""
    lines = []
    for number, text in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        try:
            lines.append({key: None if each is None else float(each) for key, each in json.loads(text).items()})
        except (ValueError, TypeError, AttributeError):
            if text.strip():
                raise ConfigError(f"Line {number} of {path} is not an object of numbers.") from None
    return lines


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _label(group: Sequence[Entry], number: int, differing: Mapping[str, Sequence[str]]) -> str:
    """What it is, and up to two more settings that set it apart from others of its kind."""
    kind = [_shown(group[0].settings.get(key) or "") for key in ("target", "algo.name")]
    alike = [
        other
        for other in range(len(next(iter(differing.values()), ())))
        if all(differing[key][other] == differing[key][number] for key in ("target", "algo.name") if key in differing)
    ]
    apart = [f"{key}={values[number]}" for key, values in differing.items() if len({values[i] for i in alike}) > 1]
    return " ".join(filter(None, [*kind, *apart[:2], "…" * (len(apart) > 2)]))


def _totals(entry: Entry) -> list[float | None]:
    """Steps, seconds, steps per second, and the last training return."""
    last = entry.log[-1] if entry.log else {}
    rates = [rate for line in entry.log if (rate := line.get("steps_per_second"))]
    return [last.get("step"), last.get("seconds"), statistics.median(rates) if rates else None, last.get("return_mean")]


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
