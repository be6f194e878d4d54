"""The settings of a branch: a new run that starts from a checkpoint of an old one, its origin."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap.algos.registry import ALGORITHMS
from hotlap.config.inputs import Inputs, value_at
from hotlap.config.modules import SETTINGS, algorithm_in, name_of, saved_names, shares_tuning
from hotlap.config.overrides import merge
from hotlap.config.run_config import NO_TARGET, PREVIOUS, RunConfig
from hotlap.config.saved import read_config
from hotlap.config.stages import StageSettings, Tree
from hotlap.config.targets import Target
from hotlap.config.trust import record
from hotlap.config.trust.refusal import words_for
from hotlap.config.trust.reopening import beyond
from hotlap.errors import ConfigError
from hotlap.store.checkpoints import Checkpoints, choice_of
from hotlap.store.folder import CONFIG, MARKER, RunFolder

OTHER_STARTS = ("init", "imitate", "stages", "earlier")  # Each of these gives a run its first weights too.


@dataclass(frozen=True)
class Origin:
    """Where a branch starts. This only reads the old run."""

    folder: RunFolder
    config: RunConfig
    checkpoints: Checkpoints
    choice: str | int  # It is `last`, `best` or a step.
    repeated: bool = False  # If so, `folder` is the branch that is being repeated, and these are of its own start.

    def setting(self, step: int | None = None) -> str:
        """Return a value of `branch` that holds in any working folder and, with `step`, at any later time."""
        if self.repeated:
            return str(self.config.branch)
        return f"{self.folder.path.absolute()}:{self.choice if step is None else step}"


def find_origin(branch: object, target: object) -> Origin:
    """Open what `branch` names. A branch's own config.yaml, as the target, needs only the start that lies beside it."""
    if not (isinstance(branch, str) and branch):
        raise ConfigError(
            f"Bad value {branch!r} for 'branch': expected RUN or RUN:STEP, in quotes if it looks like a number."
        )
    if isinstance(target, str | Path) and (file := Path(target).expanduser()).name == CONFIG:
        start = (own := RunFolder(file.parent)).start
        if (start.path / CONFIG).is_file() and (config := read_config(start)).branch == branch:
            return Origin(own, config, start.checkpoints, "last", repeated=True)
    run, colon, which = branch.rpartition(":")
    if not (colon and _is_run(run)) and (Path(branch).expanduser().is_dir() or not colon):
        run, which = branch, "last"
    elif _is_run(branch):
        raise ConfigError(f"Both {branch} and {run} are runs. Give branch={branch}:last or branch={run}/:{which}.")
    folder = RunFolder.open(run)
    return Origin(folder, read_config(folder), folder.checkpoints, choice_of(which))


def branch_stage(origin: Origin, source: Target, last: StageSettings, named: Tree) -> StageSettings:
    """Return the one stage of a branch, with the origin's settings between the recipe's and the user's.

    `last` is the stage that the run would end with otherwise. `named` has the settings that came with `branch`. Other
    starts that a recipe or a file beneath them describes make way.
    """
    if other := next((key for key in OTHER_STARTS if named.get(key) not in (None, False, "off")), None):
        raise ConfigError(f"branch gives a run its first weights, so it can't go with {other}. Leave one of them out.")
    no_other_start = {"init": None, "imitate": None}
    given = merge(last.given, no_other_start, {"branch": origin.setting()})
    if value_at(given, "algo.teacher") == PREVIOUS:
        del given["algo"]["teacher"]
    inherited = _learning(origin, given) | _environment(origin, source, given)
    num_envs = inherited.get("num_envs")
    for count in (given.get("workers"), given.get("learners")):
        if isinstance(count, int) and isinstance(num_envs, int) and count > num_envs:  # Each needs an environment.
            inherited.pop("num_envs", None)
    _require_trust(origin, source, inherited, given)
    return StageSettings(merge(last.tuned, inherited, no_other_start), given)


def inherited_inputs(origin: Origin, source: Target, given: Tree) -> Inputs:
    """Return the input files that the origin began with, but for those that the user names anew."""
    return Inputs.of(origin.folder).without(given) if source.name == origin.config.target else Inputs()


def same_algorithm(name: str, other: str) -> bool:
    """Compare two values of `algo.name`. A class stays the same when it moves, as from a script into a module."""
    return len({(":" in each, each.rpartition(":")[2].strip("<>")) for each in (name, other)}) == 1


def _is_run(path: str) -> bool:
    return bool(path) and (Path(path).expanduser() / MARKER).is_file()


def _learning(origin: Origin, given: Tree) -> Tree:
    """Return the origin's network and seed and, unless the user has chosen another algorithm, what was tuned for it."""
    old, checkpoint = origin.config, origin.checkpoints.load(origin.choice)
    # The name of the encoder is the one in config.yaml, which `_require_trust` checks.
    model = checkpoint.model.resolved(checkpoint.spec).model_dump(mode="json") | {"encoder": old.model.encoder}
    inherited: Tree = {"seed": old.seed, "model": model}
    if old.eval_env is None:
        inherited |= old.model_dump(include={"eval_every", "eval_episodes"})
    algo: dict[str, Any] = old.algo.model_dump(mode="json")
    if (chosen := value_at(given, "algo.name")) is not None:
        if same_algorithm(name_of(chosen), old.algo.name):
            algo["name"] = chosen
        elif not (old.algo.name in ALGORITHMS and shares_tuning(algorithm_in(given), ALGORITHMS[old.algo.name])):
            return inherited
    if algo.get("teacher") == PREVIOUS and old.earlier:
        algo["teacher"] = str(origin.folder.stage(list(old.earlier)[-1]).path.absolute())
    return inherited | {"algo": algo, "steps": old.steps, "num_envs": old.num_envs}


def _environment(origin: Origin, source: Target, given: Tree) -> Tree:
    """Return the origin's settings of the environment, as far as they suit the branch's target."""
    old = origin.config
    inherited: Tree = {"env": dict(source.inherited(old, origin.folder.read_marker().defaults, resuming=False))}
    if old.data and (source.name == old.target or NO_TARGET in (source.name, old.target)):
        inherited |= {"data": old.data, "held_out": old.held_out}
    if source.name == old.target and source.name is not None:
        inherited |= {"opponent": old.opponent, "league": old.league.model_dump(), "subprocesses": old.subprocesses}
        if old.cluster is None and not {"num_envs", "cluster", "learners"} & given.keys():
            inherited["workers"] = old.workers
    elif source.name is None and old.target is None:
        inherited |= {"opponent": old.opponent, "league": old.league.model_dump()}
    return inherited


def _require_trust(origin: Origin, source: Target, inherited: Tree, given: Tree) -> None:
    """Refuse to inherit code, or arguments that could do harm, unless the user's record shows them to be theirs."""
    old, run_id = origin.config, origin.folder.read_marker().id
    unnamed: Tree = {}
    for role, name in saved_names(old.model_copy(update={"imitate": None})).items():
        key = ".".join(SETTINGS[role])
        if value_at(inherited, key) != name or value_at(given, key) is not None:
            continue
        if name.startswith("<"):
            raise ConfigError(f"The old run's {key} is {name}, which can't be imported by name. Give it again.")
        if not record.knows(run_id, (role, name)):
            unnamed[role] = name
    if inherited["env"] != source.settings.get("env", {}) and not record.knows(run_id, ("target", old.target, old.env)):
        named = given["env"] if isinstance(given.get("env"), dict) else {}
        unnamed |= {"env": env} if (env := beyond(source.needing_trust(inherited["env"]), named)) else {}
    if unnamed:
        raise ConfigError(
            f"There is no record that you trained {origin.folder.path} with the code or arguments that its config.yaml "
            f"names, and the branch would use them. If you trust them, add them to the call:\n  "
            + shlex.join(words_for(unnamed))
        )
