"""One config, trained from several seeds."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from hotlap.config.overrides import leaves
from hotlap.config.run_config import RunConfig
from hotlap.config.saved import read_config
from hotlap.distributed.jobs import Ended
from hotlap.errors import ConfigError, HotlapError, RunError, suggest
from hotlap.experiments.board import Board
from hotlap.experiments.calls import Call, is_known, remember
from hotlap.experiments.folders import Out, created
from hotlap.experiments.jobs import RunJob, Score
from hotlap.experiments.scheduling import Jobs, Scheduler, scheduling
from hotlap.experiments.summaries import failure_of, gist, resume_command, saying_how_to_continue, with_interval
from hotlap.settings import Integer, Settings, counted, validate
from hotlap.store.creating import require_unused
from hotlap.store.experiments import MAX_SEEDS, Seeds, require_no_links, runs_of_seeds, seed_folder
from hotlap.store.folder import RunFolder
from hotlap.training.display import Display, short_number
from hotlap.training.resuming import RESUME_KEYS


def _listed(seeds: Any) -> Any:
    """Read `1,2,3`, `1..3` and Python's ranges. A bare number could be a seed or a count, so it is refused."""
    if isinstance(seeds, int):
        raise ValueError(f"write 1..{seeds} for that many seeds, or [{seeds}] for that one")
    if isinstance(seeds := counted(seeds), str):
        seeds = seeds.removesuffix(",").split(",")
    if isinstance(seeds, range | list):
        seeds = list(seeds[: MAX_SEEDS + 1])
        if not 0 < len(seeds) <= MAX_SEEDS:
            raise ValueError(f"expected from 1 to {MAX_SEEDS} seeds")
    return seeds


def _distinct(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        raise ValueError("a seed is given twice")
    return seeds


SeedList = Annotated[
    list[Annotated[Integer, Field(ge=0, lt=2**63)]], BeforeValidator(_listed), AfterValidator(_distinct)
]


class SeedsSettings(Settings):
    """The settings of `train` that are for all seeds together."""

    seeds: SeedList | None = None
    """Train once from each of these, such as `1,2,3` or `1..10`, into `seed-N` in the folder `out`."""
    jobs: Jobs = "auto"
    """The runs that train at once. `auto` is as many as the cores, the GPUs and the memory allow."""
    out: Out = None
    """The folder for the runs."""


def train_seeds(target: object, settings: Mapping[str, Any], display: Display, callback: Any = None) -> list[Path]:
    """Train a run for each seed, and return their folders. If any fails, that is raised once the others have ended."""
    call, own = Call.given(target, settings, list(SeedsSettings.model_fields))
    options = validate(SeedsSettings, own)
    assert options.seeds is not None
    if "seed" in settings:
        raise ConfigError("Give either seed or seeds, and not both.")
    call = call.pinned(config := call.config({"seed": options.seeds[0]}))
    if options.out is not None:
        require_unused(Path(options.out).expanduser())
    record = Seeds(**call.identity(), seeds=options.seeds)
    with scheduling(config, options.jobs, len(record.seeds), display) as scheduler, created(options.out, record) as out:
        display.say(f"Training {len(record.seeds)} seeds with {config.algo.name} in {out}, {scheduler.pace}")
        jobs = [_job(out, seed, call, None, callback) for seed in record.seeds]
        return _train(scheduler, jobs, out, record, display, is_new=True)


def resume_seeds(folder: Path, named: dict[str, Any], display: Display, callback: Any = None) -> list[Path]:
    """Continue each seed's run, and start those that have none. `named` has the target, code and settings given."""
    options = validate(SeedsSettings, {"jobs": named.pop("jobs", "auto")})
    with RunFolder(folder).locked():
        require_no_links(folder)
        record, runs = Seeds.read(folder), runs_of_seeds(folder)
        changes = {key: value for key, value in named.items() if key in RESUME_KEYS and not callable(value)}
        if len(runs) < len(record.seeds):
            _require_same_call(record, named)
            call = Call.recorded(record, folder, named)
            config = call.config({"seed": record.seeds[0]})
        else:
            call = Call(named, Path(record.working_folder) if is_known(record) else Path.cwd())
            config = validate(RunConfig, _hardware(read_config(RunFolder(runs[record.seeds[0]]))) | _hardware(changes))
        named.pop("stages", None)  # Naming them vouches for them, and a run that has started has its own.
        with scheduling(config, options.jobs, len(record.seeds), display) as scheduler:
            if changes and len(runs) < len(record.seeds):  # A seed that starts later still gets the new settings.
                record = record.model_copy(update=call.identity() | {"id": record.id})
                remember(record)
                record.write(folder)
            display.say(f"Continuing {len(record.seeds)} seeds in {folder}, {scheduler.pace}")
            jobs = [_job(folder, seed, call, named, callback) for seed in record.seeds]
            return _train(scheduler, jobs, folder, record, display, is_new=False)


def _hardware(values: Any) -> dict[str, Any]:
    """Return the settings that say how much of the machine a run takes."""
    keys = ("device", "threads", "workers", "worker_cores", "learners", "cluster")
    return {key: value for key, value in dict(values).items() if key in keys}


def _require_same_call(record: Seeds, named: Mapping[str, Any]) -> None:
    """Refuse what the runs would, as it could otherwise change only the seeds that have yet to start."""
    recorded = dict(leaves(record.call))
    for key, value in leaves(named):
        if not (key in RESUME_KEYS or callable(value) or (key in recorded and recorded[key] == value)):
            raise ConfigError(f"A resumed run can't change '{key}'. {suggest(key, RESUME_KEYS)}")


def _job(folder: Path, seed: int, call: Call, resuming: Mapping[str, Any] | None, callback: Any) -> RunJob:
    return RunJob(f"seed {seed}", seed_folder(folder.absolute(), seed), call, {"seed": seed}, resuming, callback)


def _train(
    scheduler: Scheduler, jobs: Sequence[RunJob], folder: Path, record: Seeds, display: Display, is_new: bool
) -> list[Path]:
    scores: list[Score] = []
    errors: dict[str, HotlapError] = {}
    with saying_how_to_continue(folder, display):
        for job, event in scheduler.events(iter(jobs), Board(display, "seeds", 0, len(jobs))):
            if not isinstance(event, Ended):
                continue
            if event.result is not None:
                scores.append(event.result)
                record.ended_at[job.overrides["seed"]] = event.result.step
                record.write(folder)
                display.say(f"{job.name} finished: {_kind([event.result])} {short_number(event.result.value)}")
            elif is_new and isinstance(event.error, ConfigError) and not scheduler.has_built_a_run:
                raise event.error  # It is a mistake in the call, which every seed would meet.
            else:
                errors[job.name] = failure_of(event)
                display.say(f"{job.name} failed: {gist(errors[job.name])}")
    if values := [score.value for score in scores if score.value is not None]:
        display.say(f"Mean {_kind(scores)} of {len(values)} of {len(jobs)} seeds: {with_interval(values)}")
    if errors:
        (name, first), *_ = errors.items()
        if not scores and all(isinstance(each, ConfigError) for each in errors.values()):
            raise first
        raise RunError(
            f"{len(errors)} of {len(jobs)} seeds failed ({', '.join(errors)}). To try those again: "
            f"{resume_command(folder)}\n{name}: {first}"
        )
    display.say(f"Saved in {folder}. To score them on the same episodes: hotlap eval {shlex.quote(str(folder))}")
    return [folder / job.folder.name for job in jobs]


def _kind(scores: Sequence[Score]) -> str:
    if all(score.held_out for score in scores):
        return "held-out error"
    kinds = {"evaluation" if score.evaluated else "final training" for score in scores}
    return f"{' or '.join(sorted(kinds))} return"
