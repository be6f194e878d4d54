"""Targets: the ways to say which environment to train on."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import gymnasium

from hotlap.algos.registry import config_class, family_of
from hotlap.config.atari import atari_recipe
from hotlap.config.imports import import_named, importable_name, search_working_folder
from hotlap.config.inputs import Inputs
from hotlap.config.modules import Modules, algorithm_in, shares_tuning
from hotlap.config.overrides import as_tree, merge
from hotlap.config.recipes import ClosingScores, GymRecipe, Recipe, load_recipe
from hotlap.config.run_config import NO_TARGET, RunConfig
from hotlap.config.signatures import check_keywords, digest, signature_of, unwrapped
from hotlap.envs.adapters.adapt import ONLY_GYMNASIUM, adapt
from hotlap.envs.adapters.envpool import EnvPool, require_lockstep
from hotlap.envs.protocol import Env
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError, require_extra, suggest
from hotlap.settings import validate


class Seating(Protocol):
    """Fills the seats of a turn-based game that the policy doesn't take."""

    def seat(self, env: Env, inputs: Inputs | None = None) -> None: ...


class Target(ABC):
    """A way to make environments, with the settings that suit them.

    `name` finds the target again in another process. It is None for a lambda or another unnamed function.
    """

    name: str | None
    settings: Mapping[str, Any] = {}
    evaluation: Mapping[str, Any] = {}
    closing_scores: ClosingScores | None = None
    alternatives: Mapping[str, Mapping[str, Any]] = {}
    teachers: Mapping[str, Callable[..., Any]] = {}
    envs_per_worker: int | None = None
    inputs: Inputs = Inputs()  # These are the input files of the run that it serves.
    makes_copies_at_once = False  # If so, the memory of a large batch can't be watched while it is being made.

    @abstractmethod
    def make(self, env: Mapping[str, Any], num_envs: int, subprocesses: bool, scoring: bool) -> Env:
        """Make `num_envs` copies. An environment that is already a batch keeps its own size, as `adapt` describes."""

    @contextmanager
    def opened(
        self,
        env: Mapping[str, Any],
        num_envs: int,
        subprocesses: bool = False,
        opponent: Seating | None = None,
        scoring: bool = False,
    ) -> Iterator[Env]:
        """Make the environments on the run's own input files, seat any opponent, and close them afterwards."""
        made = self.make(self.located(env), num_envs, subprocesses, scoring)
        try:
            if opponent is not None:
                opponent.seat(made, self.inputs)
            yield made
        except BaseException:
            with suppress(Exception):  # a broken environment often fails to close too, which would hide the cause
                made.close()
            raise
        made.close()

    def defaults(self, algorithm: type) -> dict[str, Any]:
        """Return the settings that lie beneath the user's, in a run of that algorithm."""
        settings = dict(self.settings)
        if not shares_tuning(algorithm, algorithm_in(settings)):
            settings = merge(settings | {"algo": {}}, as_tree(self.alternatives.get(str(family_of(algorithm)), {})))
        return merge(as_tree(config_class(algorithm).run_defaults), settings)

    def inherited(
        self, saved: RunConfig, trained_defaults: Mapping[str, str] | None, resuming: bool
    ) -> Mapping[str, Any]:
        """Return the `env.*` settings for resuming or evaluating a run on this target.

        `trained_defaults` is what `own_defaults` returned when the run began.
        """
        return saved.env if self.name == saved.target else self.settings.get("env", {})

    def own_defaults(self, env: Mapping[str, Any]) -> dict[str, str]:
        """Return a hash of the value that a factory would use in place of each of these settings, where it has one."""
        return {}

    def needing_trust(self, env: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return those of the `env.*` settings that could do harm if a stranger chose them."""
        return env

    def input_files(self, env: Mapping[str, Any]) -> Mapping[str, list[Path]]:
        """For each dotted key below `env.` that names a file or folder, list every file that is read through it."""
        return {}

    def located(self, env: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the `env.*` settings, pointed at the files that the run began with."""
        return self.inputs.locate(env, self.complete(env), self.input_files) if self.inputs.entries else env

    def complete(self, env: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `env.*` settings with their defaults filled in, where those are known."""
        return dict(env)

    def resolved(self, env: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
        """Return the `env.*` settings that a run saves, with any values that the environment chose when it was made."""
        return self.complete(env)

    def for_evaluation(self, env: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `env.*` settings with which a policy that was trained on `env` is scored."""
        return merge(env, self.evaluation)

    def rendering(self, mode: str) -> dict[str, Any]:
        """Return the `env.*` settings that make it draw, in one of Gymnasium's render modes."""
        return {}


class NoTarget(Target):
    """What a run has in place of a target if it learns from `data` with no simulator."""

    name = NO_TARGET

    def make(self, env: Mapping[str, Any], num_envs: int, subprocesses: bool, scoring: bool) -> Env:
        raise ConfigError(
            "This run learned from data alone, so it has no environment. Give one: make_env in Python, or such as "
            "target=gym:Pendulum-v1 on the command line."
        )


class RecipeTarget(Target):
    """A recipe with a simulator of its own, whose config class checks the `env.*` settings."""

    makes_copies_at_once = True

    def __init__(self, name: str, recipe: Recipe) -> None:
        self.name, self._recipe = name, recipe
        self.settings, self.evaluation = as_tree(self._recipe.settings), as_tree(self._recipe.evaluation)
        self.alternatives, self.teachers = self._recipe.alternatives, self._recipe.teachers
        self.envs_per_worker, self.env_config = self._recipe.envs_per_worker, self._recipe.env_config
        self.closing_scores = self._recipe.closing_scores

    def make(self, env: Mapping[str, Any], num_envs: int, subprocesses: bool, scoring: bool) -> Env:
        if subprocesses:
            raise ConfigError(ONLY_GYMNASIUM)
        return self._recipe.make_env(validate(self.env_config, env, "env."), num_envs)

    def complete(self, env: Mapping[str, Any]) -> dict[str, Any]:
        return validate(self.env_config, env, "env.").model_dump(mode="json")

    def resolved(self, env: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
        """The task's config reads those values from the spec. A run then keeps them if the task's rule changes."""
        chosen = getattr(validate(self.env_config, env, "env."), "chosen", None)
        return self.complete(merge(env, as_tree(chosen(spec))) if chosen else env)

    def for_evaluation(self, env: Mapping[str, Any]) -> dict[str, Any]:
        """The task's config may keep some trained settings, so that the recipe doesn't test another task."""
        kept: Any = getattr(validate(self.env_config, env, "env."), "kept_in_evaluation", dict)()
        return merge(env, self.evaluation, as_tree(kept))

    def needing_trust(self, env: Mapping[str, Any]) -> Mapping[str, Any]:
        """The recipe's own config checks its settings, and says which name code. The recipe's own code is trusted."""
        if not hasattr(self.env_config, "naming_code"):
            return {}
        given: Any = validate(self.env_config, env, "env.")
        own: Any = validate(self.env_config, self.settings.get("env", {}), "env.") if given.naming_code() else given
        return {key: terms for key, terms in given.naming_code().items() if terms != own.naming_code().get(key)}

    def input_files(self, env: Mapping[str, Any]) -> Mapping[str, list[Path]]:
        return getattr(validate(self.env_config, env, "env."), "input_files", dict)()


class BatchedTarget(RecipeTarget):
    """`batched:ID`, one of Gymnasium's classic-control tasks as a `TensorEnv`."""

    def __init__(self, name: str) -> None:
        from hotlap.envs.tensor.classic import TASKS  # Other runs needn't wait for these classes to be built.

        if (task := TASKS.get(name.removeprefix("batched:"))) is None:
            known = ", ".join(f"batched:{each}" for each in TASKS)
            raise ConfigError(f"Unknown target '{name}'. The batched tasks are {known}. For any other, use gym:ID.")
        super().__init__(name, Recipe(description=name, make_env=task, env_config=task.Config))


class GymTarget(Target):
    """`gym:ID` or `gym:module:ID`, whose `env.*` settings are keyword arguments of `gymnasium.make`."""

    def __init__(self, name: str) -> None:
        self.name, self._id = name, name.removeprefix("gym:")

    def make(self, env: Mapping[str, Any], num_envs: int, subprocesses: bool, scoring: bool) -> Env:
        if self._id.count(":") > 1 or self._id.startswith(":"):
            raise ConfigError(f"'{self.name}' is not of the form gym:ID or gym:module:ID.")
        if set(env) - {"render_mode"}:
            self._try_settings({key: value for key, value in env.items() if key != "render_mode"})
        return adapt(partial(self._make_one, env), num_envs, subprocesses, scoring)

    def inherited(
        self, saved: RunConfig, trained_defaults: Mapping[str, str] | None, resuming: bool
    ) -> Mapping[str, Any]:
        """An id is the same environment whether or not it names the module that registers it."""
        names = (str(self.name), str(saved.target))
        if all(name.startswith("gym:") for name in names) and len({name.rpartition(":")[2] for name in names}) == 1:
            return saved.env
        return super().inherited(saved, trained_defaults, resuming)

    def complete(self, env: Mapping[str, Any]) -> dict[str, Any]:
        path = _model_file(env)
        return dict(env) if path is None else {**env, "xml_file": str(path)}

    def needing_trust(self, env: Mapping[str, Any]) -> Mapping[str, Any]:
        """Text could name a module, a file or an address. Gymnasium's own environments take none but `xml_file`."""
        if ":" in self._id:
            return env
        spec = gymnasium.registry.get(self._id)
        if spec is not None and str(spec.entry_point).startswith("gymnasium.envs."):
            kept = self.inputs.find("env.xml_file", env.get("xml_file"))  # like a recipe's robot
            return {"xml_file": env["xml_file"]} if "xml_file" in env and not (kept and kept.copied) else {}
        return {key: value for key, value in env.items() if _holds_text(value)}

    def input_files(self, env: Mapping[str, Any]) -> Mapping[str, list[Path]]:
        if (path := _model_file(env)) is None:
            return {}
        if not path.is_file():
            raise ConfigError(f"env.xml_file: there is no file at {path}.")
        return {"xml_file": _mjcf_files(path)}

    def _try_settings(self, env: Mapping[str, Any]) -> None:
        """Environments mostly store their arguments unchecked, so a bad one shows only at the first step."""
        with closing(self._make_one(env)) as trial:
            try:
                trial.reset(seed=0)
                trial.action_space.seed(0)
                trial.step(trial.action_space.sample())
            except (TypeError, ValueError) as error:
                raise ConfigError(f"'{self._id}' can't step with env.{', env.'.join(env)}: {error}") from None

    def rendering(self, mode: str) -> dict[str, Any]:
        return {"render_mode": mode}

    def _make_one(self, env: Mapping[str, Any]) -> gymnasium.Env:
        try:
            return gymnasium.make(self._id, **{"disable_env_checker": True, **env})
        except gymnasium.error.UnregisteredEnv as error:
            raise ConfigError(f"Unknown Gymnasium id '{self._id}'. {self._nearest_id() or error}") from None
        except (gymnasium.error.Error, ImportError) as error:
            raise ConfigError(f"Can't make '{self._id}': {error}") from None
        except (TypeError, ValueError, AssertionError, OSError) as error:
            if not env:
                raise
            spec = gymnasium.registry.get(self._id.rpartition(":")[2])
            if spec is not None and spec.entry_point is not None:
                creator = (
                    pkgutil.resolve_name(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
                )
                check_keywords(env, self._id, creator, gymnasium.make)
            raise ConfigError(f"Can't make '{self._id}' with env.{', env.'.join(env)}: {error}") from None

    def _nearest_id(self) -> str | None:
        hint = suggest(self._id, gymnasium.registry)
        return hint if hint.startswith("Did you mean") else None


class GymRecipeTarget(GymTarget):
    """A recipe that is a Gymnasium id with tuned settings."""

    def __init__(self, name: str, recipe: GymRecipe) -> None:
        require_extra("classic", *recipe.needs)
        self.name, self._id, self.settings = name, recipe.id, as_tree(recipe.settings)

    def defaults(self, algorithm: type) -> dict[str, Any]:
        """Its sizes are tuned together with its algorithm, so another gets those of the plain id."""
        if not shares_tuning(algorithm, algorithm_in(self.settings)):
            return GymTarget(self._id).defaults(algorithm)
        return super().defaults(algorithm)


class EnvPoolTarget(Target):
    """`envpool:ID`, whose `env.*` settings are the pool's options."""

    makes_copies_at_once = True

    def __init__(self, name: str) -> None:
        require_extra("envpool", "envpool")
        import envpool

        self.name, self._id, self._library = name, name.removeprefix("envpool:"), envpool
        if self._id not in (known := envpool.list_all_envs()):
            hint = suggest(self._id, known)
            hint = hint if hint.startswith("Did you mean") else "envpool.list_all_envs() has them all."
            raise ConfigError(f"Unknown EnvPool id '{self._id}'. {hint}")

    def make(self, env: Mapping[str, Any], num_envs: int, subprocesses: bool, scoring: bool) -> Env:
        if subprocesses:
            raise ConfigError(ONLY_GYMNASIUM)
        known = {*self._library.make_spec(self._id).config._fields, "render_mode"} - {"seed", "num_envs"}
        for key in env:
            if key in ("seed", "num_envs"):
                raise ConfigError(f"The run sets the pool's {key}. Give {key}={env[key]} without 'env.'")
            if key not in known:
                raise ConfigError(f"Unknown key 'env.{key}' for {self._id}. {suggest(key, known)}")
        return EnvPool(partial(self._make_pool, env, num_envs))

    def rendering(self, mode: str) -> dict[str, Any]:
        return {"render_mode": mode}

    def _make_pool(self, env: Mapping[str, Any], num_envs: int, seed: int) -> Any:
        try:
            pool = self._library.make_gymnasium(self._id, num_envs=num_envs, seed=seed, **env)
        except (TypeError, ValueError, AssertionError, RuntimeError) as error:
            raise ConfigError(f"Can't make '{self._id}' with env={dict(env)}: {str(error).splitlines()[0]}") from None
        require_lockstep(pool)
        return pool


class FactoryTarget(Target):
    """A user's function that makes an environment, and takes the `env.*` settings as keyword arguments."""

    def __init__(self, factory: Callable[..., object], name: str | None) -> None:
        self.name, self._factory = name, factory

    def make(self, env: Mapping[str, Any], num_envs: int, subprocesses: bool, scoring: bool) -> Env:
        try:
            signature_of(self._factory).bind(**env)
        except TypeError as error:
            check_keywords(env, self.name or "the factory", self._factory)
            raise ConfigError(f"Can't call {self.name or 'the factory'}: {error}. Give it as env.KEY=VALUE.") from None
        return adapt(partial(self._factory, **env), num_envs, subprocesses, scoring)

    def inherited(
        self, saved: RunConfig, trained_defaults: Mapping[str, str] | None, resuming: bool
    ) -> Mapping[str, Any]:
        """A function gets the saved settings that it accepts, except where the caller has chosen a value.

        A bound argument or a default is such a choice, unless the run was trained on that same function with that same
        value, and its settings replaced the value then too. When resuming, a default is no choice, since a function
        that was only renamed or edited must not change the environment in the middle of a run.
        """
        if self.name is not None and self.name == saved.target:
            return saved.env
        parameters, own = signature_of(self._factory).parameters, self.own_defaults(saved.env)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        bound = unwrapped(self._factory)[1]
        if resuming:
            own = {key: own[key] for key in own if key in bound}
        if trained_defaults is None:  # an older run, whose function is not known if it had no name
            trained_defaults = {key: own[key] for key in own if key not in bound} if saved.target is None else {}
        return {
            key: value
            for key, value in saved.env.items()
            if (takes_any or key in parameters) and (key not in own or own[key] == trained_defaults.get(key))
        }

    def own_defaults(self, env: Mapping[str, Any]) -> dict[str, str]:
        function, bound = unwrapped(self._factory)
        name, parameters = getattr(function, "__qualname__", type(function).__name__), signature_of(function).parameters
        values = {
            key: [name, "default", each.default] for key, each in parameters.items() if each.default is not each.empty
        }
        values |= {key: [name, "bound", value] for key, value in bound.items()}
        return {key: digest(values[key]) for key in env if key in values}

    def rendering(self, mode: str) -> dict[str, Any]:
        return {"render_mode": mode} if "render_mode" in signature_of(self._factory).parameters else {}


def resolve_target(target: object) -> Target:
    """Return the target for a name or a function. A name of the user's code is imported."""
    if target is None or (isinstance(target, str) and target == NO_TARGET):
        return NoTarget()
    if hasattr(target, "step") and not callable(target):
        raise ConfigError(
            "Pass a function that makes the environment, such as `lambda: gym.make(...)`, not one itself."
        )
    if callable(target):
        return FactoryTarget(target, importable_name(target))
    if not isinstance(target, str):
        raise ConfigError(f"A target is a name or a function that makes an environment, not {target!r}.")
    if target.startswith("gym:"):
        if not names_no_code(target):
            search_working_folder()
        return GymTarget(target)
    if target.startswith("batched:"):
        return BatchedTarget(target)
    if target.startswith("atari:"):
        return RecipeTarget(*atari_recipe(target.removeprefix("atari:")))
    if target.startswith("envpool:"):
        return EnvPoolTarget(target)
    if ":" in target:
        return FactoryTarget(import_named(target, "factory"), target)
    if target in gymnasium.registry:
        raise ConfigError(f"Unknown recipe '{target}'. Did you mean 'gym:{target}'?")
    recipe = load_recipe(target)
    return GymRecipeTarget(target, recipe) if isinstance(recipe, GymRecipe) else RecipeTarget(target, recipe)


def evaluation_target(config: RunConfig, trained: Target, modules: Modules) -> tuple[Target, Mapping[str, Any]]:
    """Return what periodic evaluation plays on, and its `env.*` settings. Another target than the run's has its own."""
    if config.eval_env in (None, trained.name):
        return trained, config.env
    if modules.eval_env is None and str(config.eval_env).startswith("<"):
        raise ConfigError(
            "It can't be imported by name. Pass it again from Python, or turn evaluation off with eval_every=None."
        )
    target = resolve_target(modules.eval_env or config.eval_env)
    return target, target.settings.get("env", {})


def names_no_code(target: str) -> bool:
    """Tell whether it is a recipe, a built-in task or game, or a plain Gymnasium id, which are installed already."""
    return target.startswith(("batched:", "atari:")) or ":" not in target.removeprefix("gym:")


def _model_file(env: Mapping[str, Any]) -> Path | None:
    """Gymnasium's MuJoCo tasks take `xml_file` as a path if it starts like one, and else as one of their own models."""
    name = env.get("xml_file")
    return Path(name).expanduser().absolute() if isinstance(name, str) and name.startswith((".", "/", "~")) else None


def _mjcf_files(path: Path) -> list[Path]:
    """The walking task knows which files an MJCF file refers to, and its recipe is the way to reach it from here."""
    walking: Any = load_recipe("go1-walk")
    return walking.env_config(model=str(path)).input_files()["model"]


def _holds_text(value: Any) -> bool:
    return any(map(_holds_text, value)) if isinstance(value, list) else isinstance(value, str | Mapping)
