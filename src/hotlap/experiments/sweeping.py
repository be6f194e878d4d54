"""`hotlap sweep`: from a target and some ranges, to the settings that do best on fresh seeds."""

import itertools
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hotlap.config.identity import describe_factory
from hotlap.config.overrides import as_tree, dump_yaml, leaves
from hotlap.config.run_config import RunConfig
from hotlap.distributed.cluster import opened_cluster
from hotlap.errors import ConfigError, require_extra
from hotlap.evaluation.intervals import Estimate, estimate_mean
from hotlap.experiments.calls import Call, Tree, is_known, remember, risky, texts_in, without
from hotlap.experiments.folders import Out, created
from hotlap.experiments.rehearsal import Plan, Rehearsal
from hotlap.experiments.scheduling import Jobs, Scheduler, scheduling
from hotlap.experiments.seeds import SeedList
from hotlap.experiments.space import Space, is_like_a_range, read_space
from hotlap.experiments.summaries import saying_how_to_continue, typed, with_interval, written
from hotlap.ops.randomness import derive_seed
from hotlap.settings import Count, Integer, Positive, Settings, validate
from hotlap.store.creating import require_unused
from hotlap.store.experiments import BEST, MAX_TRIALS, Sweep, finalist_folder, require_no_links
from hotlap.store.files import written_atomically
from hotlap.store.folder import PathLike, RunFolder
from hotlap.training.display import Display

FRESH_SEEDS = 3
# These change how a sweep goes on, and not what its results mean, so they may differ when it is continued.
CHANGEABLE = ("trials", "finalists", "jobs", "cluster", "cluster_timeout")


class SweepSettings(Settings):
    """The settings of `sweep` itself. All others are those of its runs."""

    trials: Annotated[Count, Field(le=MAX_TRIALS)] = 30
    """The trials in all, with those that are pruned or fail."""
    finalists: Annotated[Count, Field(le=100)] = 3
    """How many of the best trials are trained again."""
    seeds: SeedList | None = None
    """The fresh seeds that each finalist is trained from. By default there are three, which follow from `seed`."""
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """Seeds the search, and gives each trial a seed of its own."""
    eval_episodes: Count = 20
    """The episodes of each evaluation."""
    jobs: Jobs = "auto"
    """The runs that train at once. `auto` is as many as the cores, the GPUs and the memory allow."""
    cluster: str | None = None
    """A Ray cluster to train the runs on, given as for `train`."""
    cluster_timeout: Annotated[Positive, Field(le=86_400)] = 60.0
    """Seconds to wait for the head, and for a place for each job."""
    out: Out = None
    """The sweep's folder. If the same sweep is there already, it goes on."""


@dataclass(frozen=True)
class SweepResult:
    """What a sweep found."""

    folder: Path
    """The sweep's folder, which has `best.yaml`."""
    settings: dict[str, Any]
    """The best value of each searched key. Give them to `train` as `**settings`, with the sweep's other settings."""
    score: Estimate
    """Their mean return over fresh seeds, with its 95% interval, as `mean`, `low` and `high`."""
    runs: Path
    """The folder of seeds in which they were trained again."""


def sweep(
    target: PathLike | Callable[..., object] | None = None,
    space: Mapping[str, Any] | None = None,
    *,
    quiet: bool = False,
    **settings: Any,
) -> SweepResult:
    """Search for good settings, train the best few again from fresh seeds, and write the winner as `best.yaml`.

    Args:
        target: As in `train`.
        space: For each dotted key, a range as text, such as `"1e-4..1e-2"`, or a list of choices. By default it is
            the algorithm's usual space.
        quiet: Whether to show no progress. Otherwise it goes to standard error.
        **settings: The sweep's own, such as `trials` and `out`, and those that all its runs share.

    Returns:
        The best settings and their score. Calling it again with the same `out` continues the sweep.
    """
    return start_sweep(target, space or {}, settings, Display(None if quiet else sys.stderr))


def start_sweep(target: object, space: Mapping[str, Any], settings: Mapping[str, Any], display: Display) -> SweepResult:
    """Begin a sweep, or continue the one in `out` if this is the call that began it."""
    require_extra("sweep", "optuna")
    call, searched, own = _divided(target, space, settings)
    options = validate(SweepSettings, own)
    asked: dict[str, Any] = {key: each.written for key, each in searched.items()}
    branch = call.values.get("branch")
    # A function without a name would pass for any other, as would that of a script after it was edited.
    environment = describe_factory(target) if str(call.named()["target"]).startswith("<") else None
    if options.out is not None and Sweep.is_in(folder := Path(options.out).expanduser()):
        with RunFolder(folder).locked():
            record = Sweep.read(folder)
            if branch and branch == record.options.get("branch"):
                call = call.overridden({"branch": record.call.get("branch")})
            _require_same_sweep(record, call, asked, folder)
            if environment != record.environment:
                raise ConfigError(
                    f"{folder} has a sweep of another function, or of this one before it or its variables changed. "
                    "Choose another `out`, or continue that sweep with hotlap.resume(out, make_env)."
                )
            return _continue(folder, record, call, own, display)
    if options.out is not None:
        require_unused(Path(options.out).expanduser())
    call = call if "branch" in searched else call.pinned(_any_config(call, searched))
    with ExitStack() as stack:
        scheduler = _scheduler(stack, call, searched, options, display)
        plan: Plan = scheduler.call(Rehearsal(call, searched))
        record = Sweep(
            **call.identity(),
            space={key: each.written for key, each in plan.space.items()},
            options={**_recorded(options), "asked": asked, "branch": branch},
            environment=environment,
        )
        folder = stack.enter_context(created(options.out, record))
        return _run(folder, record, call, plan, options, scheduler, display)


def resume_sweep(folder: Path, named: dict[str, Any], display: Display) -> SweepResult:
    """Continue a sweep from its record alone. `named` has the code and the settings that `resume` was given."""
    require_extra("sweep", "optuna")
    own = {key: named.pop(key) for key in SweepSettings.model_fields if key in named and key != "out"}
    with RunFolder(folder).locked():
        record = Sweep.read(folder)
        kept = {"cluster": record.options.get("cluster")}
        if not is_known(record) and (any(risky(record.call)) or any(risky(kept)) or _searches_risky(record, {})):
            raise ConfigError(
                f"There is no record that you started {folder} with the code, arguments or address that it names. To "
                "continue it, repeat the `hotlap sweep` command that did, with the same `out`."
            )
        for key, value in leaves(named):
            if not callable(value):
                raise _unchangeable(key)
        return _continue(folder, record, Call.recorded(record, folder, named), kept | own, display)


def _unchangeable(key: str) -> ConfigError:
    return ConfigError(f"A resumed sweep can't change '{key}'. It can change {', '.join(CHANGEABLE)}.")


def _divided(target: object, space: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[Call, Space, Tree]:
    """Return the settings that all runs share, those that are searched, and the sweep's own.

    A range may stand in place of any value. If a searched key has a single value too, the first trial gets that.
    """
    if not isinstance(space, Mapping):
        raise ConfigError(f"A sweep's space is a dict, such as {{'algo.lr': '1e-4..1e-2'}}, not {space!r}.")
    if "callback" in settings:
        raise ConfigError("A sweep takes no callback.")
    own_keys, settings = list(SweepSettings.model_fields), as_tree(settings)
    ranges = {key: value for key, value in leaves(settings) if is_like_a_range(value) and key not in own_keys}
    call, own = Call.given(target, without(settings, ranges), own_keys)
    if staged := next(filter(is_like_a_range, texts_in(call.values.get("stages"))), None):
        raise ConfigError(
            f"With a list of stages, give the range {staged} in the call: as KEY={staged} for the last stage, or as "
            f"earlier.NAME.KEY={staged} for another."
        )
    in_file = {key: value for key, value in leaves(call.values) if is_like_a_range(value)}
    return Call(without(call.values, in_file)), _read_space(in_file | ranges | dict(leaves(space))), own


def _read_space(written: Mapping[str, Any]) -> Space:
    for key in written:
        if key in ("target", "eval_every", "eval_env", *SweepSettings.model_fields):
            raise ConfigError(f"A sweep can't search '{key}'. Give it one value.")
    return read_space(written)


def _searches_risky(record: Sweep, asked: Mapping[str, Any]) -> bool:
    """Tell whether a trial could get a value that needs trust, other than those that the user has `asked` for."""
    space = _read_space({key: each for key, each in record.space.items() if each != asked.get(key)})
    trees = (as_tree({key: value}) for key, each in space.items() for value in each.values)
    return any(key != "target" for tree in trees for key, _ in risky(tree | {"target": record.call["target"]}))


def _recorded(options: SweepSettings) -> dict[str, Any]:
    """`jobs` suits one machine, and the next may be another."""
    return options.model_dump(mode="json", exclude={"out", "jobs"})


def _require_same_sweep(record: Sweep, call: Call, asked: Mapping[str, Any], folder: Path) -> None:
    """The record's space is what is searched, so it must follow from the call: anyone may have written it."""
    before, now = dict(leaves(record.call)), dict(leaves(call.named()))
    if record.options.get("asked") != asked or (not is_known(record) and _searches_risky(record, asked)):
        differing = "ranges and choices"
    elif changed := [key for key in before | now if key not in before or key not in now or before[key] != now[key]]:
        differing = f"'{changed[0]}'"
    else:
        return
    raise ConfigError(f"{folder} has a sweep that differs in its {differing}. Choose another `out`.")


def _continue(folder: Path, record: Sweep, call: Call, own: Mapping[str, Any], display: Display) -> SweepResult:
    """A cluster is used only if `own` names it."""
    saved = {key: value for key, value in record.options.items() if key not in ("asked", "branch", "cluster")}
    before, options = validate(SweepSettings, saved), validate(SweepSettings, saved | dict(own))
    for key in own.keys() - {*CHANGEABLE, "out"}:
        if getattr(options, key) != getattr(before, key):
            raise _unchangeable(key)
    if options.trials < len(record.trials):
        raise ConfigError(f"trials={options.trials} is the sweep's total, and it has {len(record.trials)} already.")
    require_no_links(folder)
    space = _read_space(record.space)
    for trial in record.trials:
        fits = trial.settings.keys() == space.keys() and all(trial.settings[key] in space[key] for key in space)
        if not fits or (trial.state == "complete" and not trial.scores):
            raise ConfigError(f"{folder / record.FILE} is damaged: one of its trials doesn't fit its space.")
    with ExitStack() as stack:
        scheduler = _scheduler(stack, call, space, options, display)
        record.options |= _recorded(options)
        record.working_folder = str(call.working_folder)
        remember(record)
        record.write(folder)
        return _run(folder, record, call, Plan(space, None), options, scheduler, display)


def _scheduler(stack: ExitStack, call: Call, space: Space, options: SweepSettings, display: Display) -> Scheduler:
    address, cluster = validate(RunConfig, {"cluster": options.cluster}).cluster, None
    config = _any_config(call, space)
    if address is not None:
        cluster = stack.enter_context(opened_cluster(address, options.cluster_timeout))
    runs = max(options.trials, options.finalists * len(_fresh_seeds(options)))
    return stack.enter_context(scheduling(config, options.jobs, runs, display, cluster))


def _any_config(call: Call, space: Space) -> RunConfig:
    """Return the config of some trial, for the size of a run. This finds most mistakes before any process starts."""
    errors = []
    for values in itertools.islice(itertools.product(*(each.values for each in space.values())), 64):
        try:
            return call.overridden(dict(zip(space, values, strict=True))).config({})
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _fresh_seeds(options: SweepSettings) -> list[int]:
    """These are short enough to type, and apart from the small seeds that users will test the result on."""
    first = 1000 + derive_seed(options.seed, "finalists") % 8000
    return options.seeds or list(range(first, first + FRESH_SEEDS))


def _run(
    folder: Path, record: Sweep, call: Call, plan: Plan, options: SweepSettings, scheduler: Scheduler, display: Display
) -> SweepResult:
    from hotlap.experiments.search import quiet_optuna  # These import Optuna, which is an extra.
    from hotlap.experiments.trials import Rounds

    spelled = {key: each.written for key, each in plan.space.items()}
    searched = {key: each if isinstance(each, str) else ",".join(map(typed, each)) for key, each in spelled.items()}
    verb = "Continuing a sweep of" if record.trials else "Sweeping"
    display.say(f"{verb} {options.trials} trials in {folder}, {scheduler.pace}: {written(searched)}")
    rounds = Rounds(folder, record, call, plan.space, options.seed, options.eval_episodes, scheduler, display)
    with saying_how_to_continue(folder, display), quiet_optuna():
        rounds.search(options.trials, plan.untuned)
        number = rounds.retrain(options.finalists, _fresh_seeds(options))
    best = record.trials[number]
    scores = [score for score in best.fresh_scores if score is not None]
    summary = f"Trial {number} did best, with a mean return on {len(scores)} fresh seeds of {with_interval(scores)}"
    if record.best != number or not (folder / BEST).exists():  # Otherwise it is up to date, and may have been edited.
        with written_atomically(folder / BEST) as draft:
            draft.write_text(f"# {summary}.\n{dump_yaml(call.overridden(best.settings).as_file())}", encoding="utf-8")
    record.best = number
    record.write(folder)
    display.say(f"{summary}: {written(best.settings)}")
    if not str(record.call["target"]).startswith("<"):
        display.say(f"To train with these settings: hotlap train {shlex.quote(str(folder / BEST))}")
    return SweepResult(folder, dict(best.settings), estimate_mean(scores), finalist_folder(folder, number))
