"""The settings of a run."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    SerializeAsAny,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)

from hotlap.algos.bc import BCConfig
from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.ppo_config import PPOConfig
from hotlap.algos.registry import CONFIGS, DEFAULT, config_class
from hotlap.data.recorded.minari import PREFIX as MINARI
from hotlap.errors import ConfigError, suggest
from hotlap.nn.config import ModelConfig
from hotlap.settings import Count, File, Fraction, Integer, NonNegative, Positive, Settings, validate
from hotlap.store.folder import IMITATION

PREVIOUS = "previous"  # As `init` or `algo.teacher`, this names the result of the stage before.
NO_TARGET = "none"  # This is the target of a run that has only `data`.
EVALUATIONS = 10  # A run has this many if it is to be evaluated, and was given no `eval_every`.
STAGE_NAME = r"[a-z0-9][a-z0-9_-]{0,39}"  # It is a folder's name, also where capitals are not told apart.
# All stages of a run have the same value of each of these.
WHOLE_RUN_KEYS = (
    "target",
    "seed",
    "branch",
    "keep_replay",
    "device",
    "learners",
    "learner_timeout",
    "cluster",
    "cluster_learners",
    "cluster_timeout",
    "tracker",
)

NumEnvs = Annotated[Count, Field(le=2**20)]
StageName = Annotated[str, Field(pattern=f"^{STAGE_NAME}$")]


def unknown_algorithm(name: object) -> ConfigError:
    if name is None:
        return ConfigError("These `algo` settings name no algorithm. Give yours as `Class.Config(name=Class, ...)`.")
    hint = suggest(str(name).lower(), CONFIGS)
    return ConfigError(f"Bad value {name!r} for 'algo'. {hint} Your own is package.module:Class.")


class UncheckedAlgo(AlgorithmConfig):
    """The settings of a user's algorithm, as they were written.

    Only its class can check them, and reading a config imports nothing. `RunConfig.checked` puts the real ones here.
    """

    model_config = ConfigDict(extra="allow")

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set or key in (self.model_extra or {})}

    @property
    def needs(self) -> NoReturn:
        raise TypeError(f"What {self.name} needs is not known until its class has checked its settings.")

    @property
    def networks(self) -> NoReturn:
        raise TypeError(f"The networks of {self.name} are not known until its class has checked its settings.")


class Imitation(Settings):
    """The `imitate.*` settings: what differs in a run of `algo=bc` that comes first."""

    steps: Count = 100_000
    """Valid agent steps of imitation."""
    num_envs: NumEnvs | None = None
    """By default, the run's."""
    algo: BCConfig = Field(default_factory=BCConfig)
    """The `algo.*` settings of `bc`."""
    env: dict[str, JsonValue] = Field(default_factory=dict)
    """The `env.*` settings that differ."""
    opponent: str | None = None
    """By default, the run's."""

    @field_validator("algo")
    @classmethod
    def _only_bc(cls, algo: BCConfig) -> BCConfig:
        if algo.name != "bc":
            raise ConfigError(f"imitate.algo.name={algo.name} is not possible, as the first stage is always bc.")
        return algo


LEAGUE = "league"


class LeagueConfig(Settings):
    """The `league.*` settings, for `opponent=league`."""

    every: Count = 10
    """The iterations between two checkpoints that join the league."""
    size: Annotated[Count, Field(le=256)] = 8
    """The most checkpoints in it. The one that the learner beats most often makes room."""


class RunConfig(Settings):
    """The settings that config.yaml holds. The run folder is not among them, so the file can start another run."""

    target: str | None = None
    """In a YAML file: what to train on."""
    steps: Count = 300_000
    """Valid agent steps. Training ends with the first iteration that reaches it."""
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """Seeds weights, actions, shuffles and environments."""
    num_envs: NumEnvs | Literal["auto"] = "auto"
    """Copies of the environment, over all workers. `auto` is the algorithm's, or the size of one that is a batch."""
    algo: SerializeAsAny[AlgorithmConfig] = Field(default_factory=PPOConfig)
    """`ppo`, `sac`, `fastsac`, `td3`, `dqn`, `pqn`, `bc`, or your own as `package.module:Class`."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    env: dict[str, JsonValue] = Field(default_factory=dict)
    """A recipe's own settings, or keyword arguments of `gym.make` or of your factory."""
    data: Annotated[str, Field(min_length=1)] | None = None
    """Recorded episodes to learn from, or to fill replay with: `FILE.npz` or `minari:ID`."""
    held_out: Annotated[Fraction, Field(lt=1)] = 0.1
    """The share of those episodes, or of recorded games, that an algorithm which never acts is only measured on."""
    opponent: str = "self"
    """Who takes the other seats of a turn-based game: `self`, `league`, a bot or a run folder."""
    league: LeagueConfig = LeagueConfig()
    init: Annotated[Literal["previous"] | File | None, Field(union_mode="left_to_right")] = None
    """A run folder whose last weights to start from, or `previous` for those of the stage before."""
    branch: str | None = None
    """`RUN`, `RUN:STEP` or `RUN:best`: a checkpoint whose weights, optimiser, statistics and replay to start from."""
    keep_replay: Literal["auto"] | bool = "auto"
    """Whether a branch keeps the old run's replay buffer. `auto` does unless the environment has changed."""
    imitate: Imitation | None = None
    """A stage of imitation that comes first. `off` leaves a recipe's out."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA if there is one, but not for [a small network](gpu.md#what-auto-chooses) on a CPU simulator."""
    precision: Literal["auto", "fp32", "tf32", "bf16"] = "auto"
    """Of the networks' forward and backward passes. Only a GPU has `tf32`."""
    compile: Literal[
        "auto", "off", "kernels", "default", "max-autotune-no-cudagraphs", "reduce-overhead", "max-autotune"
    ] = "auto"
    """How whole steps are compiled. `kernels` generates C++, the rest use Inductor, and the last two CUDA graphs."""
    threads: Annotated[Count, Field(le=1024)] | Literal["auto"] = "auto"
    """PyTorch's CPU threads during the run."""
    workers: Annotated[Integer, Field(ge=0, le=4096)] = 0
    """Collector processes. With 0 the learner collects for itself."""
    worker_cores: Annotated[Count, Field(le=1024)] | Literal["auto"] = "auto"
    """Cores of each collector, and of each learner on a cluster. `auto` is 1 there, and elsewhere a share of this
    machine."""
    worker_gpus: Fraction = 0.0
    """On a cluster, the share of a GPU that each collector acts on. `worker_device=cuda` takes a whole one."""
    worker_device: Literal["cpu", "cuda"] = "cpu"
    """Where collectors act. A second context on the learner's card slows every host read in both."""
    worker_timeout: Positive = 60.0
    """Seconds that a collector may go without finishing a step, or take to make, reset or close an environment."""
    learners: Annotated[Count, Field(le=1024)] = 1
    """Data-parallel processes: one per GPU, or one per share of the cores."""
    learner_timeout: Annotated[Positive, Field(le=3600)] = 120.0
    """Seconds that learners wait for one that is making its environments, collecting or updating."""
    cluster: str | None = None
    """`HOST:PORT` of a Ray head, `auto` for the one that this machine belongs to, or `local`."""
    cluster_learners: bool = False
    """Place all learners but the first on the cluster too."""
    cluster_timeout: Annotated[Positive, Field(le=86_400)] = 60.0
    """Seconds to wait for the head, and for a place for each actor. Raise it for an autoscaler."""
    max_restarts: Annotated[Integer, Field(ge=0)] = 10
    """How often each collector on a cluster may be replaced, counted anew by `resume`."""
    subprocesses: bool = False
    """Step each copy of a Gymnasium environment in a process of its own."""
    checkpoint_seconds: NonNegative = 60.0
    """Time between checkpoints. 0 saves every iteration."""
    keep_checkpoints: Count | Literal["all"] = 3
    """How many of the latest checkpoints to keep besides the best, or `all`."""
    tracker: Literal["wandb"] | None = None
    """A service that gets the metrics too."""
    eval_every: Count | None = None
    """Steps between evaluations during training."""
    eval_episodes: Count = 20
    """The episodes in each periodic evaluation."""
    eval_env: str | None = None
    """A factory or a target for the periodic evaluations. With it, `eval_every` defaults to a tenth of `steps`."""
    stage: StageName | None = None
    """In config.yaml: the name of the stage that these settings are for, if the run listed `stages`."""
    earlier: dict[StageName, dict[str, JsonValue]] = Field(default_factory=dict)
    """The settings of each stage before the last, by its name, as in `earlier.teacher.steps=1e6`."""

    _changes: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def changes(self) -> Mapping[str, str]:
        """The keys that the user changed, each with the key as they typed it. A config that was read back has none."""
        return self._changes

    def with_changes(self, changes: Mapping[str, str]) -> Self:
        copy = self.model_copy()
        copy._changes = dict(changes)
        return copy

    @field_validator("algo", mode="before")
    @classmethod
    def _by_name(cls, algo: Any) -> Any:
        if not isinstance(algo, dict):
            return algo
        name = algo.get("name", DEFAULT)
        if isinstance(name, str) and ":" in name:
            return UncheckedAlgo.model_construct(**algo)
        if not isinstance(name, str) or name not in CONFIGS:
            raise unknown_algorithm(name)
        return validate(CONFIGS[name], algo, "algo.")

    @field_validator("data")
    @classmethod
    def _found_from_any_folder(cls, data: str | None) -> str | None:
        return data if data is None or data.startswith(MINARI) else str(Path(data).expanduser().absolute())

    @field_validator("imitate", mode="before")
    @classmethod
    def _on_or_off(cls, imitate: Any) -> Any:
        return {} if imitate is True else None if imitate is False else imitate

    @field_serializer("imitate")
    def _only_what_differs(self, imitate: Imitation | None) -> dict[str, Any] | None:
        return None if imitate is None else imitate.model_dump(mode="json", exclude_unset=True)

    def checked(self, algorithm: type) -> Self:
        """Return this config with the `algo.*` settings checked and completed by the algorithm's own `Config`."""
        if not isinstance(self.algo, UncheckedAlgo):
            return self
        return self.model_copy(update={"algo": validate(config_class(algorithm), self.algo.model_dump(), "algo.")})

    @model_validator(mode="after")
    def _stages_are_told_apart(self) -> Self:
        if self.earlier and (self.stage is None or {self.stage, IMITATION} & self.earlier.keys()):
            raise ConfigError(f"Each stage needs a name of its own, and '{IMITATION}' is that of `imitate`.")
        return self

    @property
    def has_start(self) -> bool:
        """Whether its first weights come from another run or stage."""
        return bool(self.init or self.imitate or self.branch)

    @property
    def offline(self) -> bool:
        """Whether this stage learns from `data` alone, and never acts. Its algorithm must be checked."""
        if self.data is None:
            return False
        needs = self.algo.needs
        return needs.offline or not (needs.own_actions or needs.uses_replay)

    @property
    def imitates_data(self) -> bool:
        """Whether the stage that `imitate` describes learns from `data`, as it does unless it is given a teacher."""
        return bool(self.data and self.imitate and self.teacher is None)

    @property
    def uses_previous(self) -> bool:
        """Whether this stage, or its imitation, needs the policy of the last of the `earlier` stages."""
        return PREVIOUS in (self.init, self.teacher)

    def earlier_stages(self) -> dict[str, Self]:
        """Return the config of each of the `earlier` stages, in order. A user's algorithm is not yet checked."""
        shared: dict[str, Any] = self.model_dump(include=set(WHOLE_RUN_KEYS))
        shared |= {"earlier": {}, "imitate": None, "eval_env": None}
        return {
            name: validate(type(self), values | shared | {"stage": name}, f"earlier.{name}.").with_changes(
                self._changes_under(f"earlier.{name}.")
            )
            for name, values in self.earlier.items()
        }

    def stages_before(self) -> list[Self]:
        """Return the configs of all stages but the last, in the order in which they are trained."""
        return [*self.earlier_stages().values(), *([self.imitation()] if self.imitate else [])]

    def with_earlier(self, stage: "RunConfig", only_chosen: bool = False) -> Self:
        """Return this config with that of an earlier stage added or replaced.

        With `only_chosen`, its defaults are left out, as some of them are fitted to the environment once that is open.
        """
        left_out = {*WHOLE_RUN_KEYS, "stage", "earlier", "imitate", "eval_env"}
        values = stage.model_dump(mode="json", exclude=left_out, exclude_unset=only_chosen)
        return self.model_copy(update={"earlier": self.earlier | {str(stage.stage): values}})

    def _changes_under(self, prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): typed for key, typed in self.changes.items() if key.startswith(prefix)}

    @property
    def imitation_env(self) -> dict[str, Any]:
        """The `env.*` settings of the stage that `imitate` describes."""
        return self.env | (self.imitate.env if self.imitate else {})

    @property
    def teacher(self) -> str | None:
        """The name of this stage's teacher, or of its imitation's."""
        return getattr((self.imitate or self).algo, "teacher", None)

    def imitation(self) -> Self:
        """Return the config of the stage that `imitate` describes. This config's algorithm must be checked."""
        assert self.imitate is not None
        own = self.imitate.model_dump(exclude_unset=True, exclude_none=True)
        algo = {"gamma": self.algo.gamma, **own.get("algo", {}), "name": "bc"}
        stage = {"steps": self.imitate.steps, "algo": algo, "env": self.imitation_env, "imitate": None}
        stage |= {"stage": IMITATION, "earlier": {}, "eval_every": None, "eval_env": None}
        stage["compile"] = "off" if self.compile == "off" else "auto"  # The stage may be too short to gain by it.
        stage["data"] = self.data if self.imitates_data else None
        if self.imitates_data or (self.learners > 1 and not self.algo.needs.divides_envs):
            own.setdefault("num_envs", "auto")
        changes = self._changes_under("imitate.")
        return validate(type(self), self.model_dump(warnings=False) | own | stage).with_changes(changes)

    @field_validator("compile", mode="before")
    @classmethod
    def _compile_mode(cls, mode: Any) -> Any:
        # YAML reads a bare `off` as false and `on` as true.
        return "off" if mode is None or mode is False else "default" if mode is True else mode

    @field_validator("cluster", mode="before")
    @classmethod
    def _address(cls, cluster: Any) -> Any:
        if cluster is None or cluster is False or cluster in ("off", "none"):
            return None
        if not re.fullmatch(r"local|auto|([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", str(cluster)):
            raise ValueError("expected local, auto, or HOST:PORT as `ray start --head` prints it, with no ray://")
        return cluster

    @model_validator(mode="after")
    def _gpu_shares_need_ray(self) -> Self:
        if self.worker_gpus and not self.cluster:
            raise ConfigError("worker_gpus is a share that Ray hands out. Without a cluster, set worker_device=cuda.")
        return self
