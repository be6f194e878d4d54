"""What `data` adds to a stage: batches in place of an environment's, or a replay buffer that starts full."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Algorithm
from hotlap.collect.recorded import RecordedSource
from hotlap.config.run_config import NO_TARGET, RunConfig
from hotlap.config.targets import Target
from hotlap.data.batch import Batch
from hotlap.data.recorded.dataset import Dataset
from hotlap.data.recorded.reading import files_of, naming_data, read_dataset
from hotlap.data.recorded.spaces import described, fitted, has_masks, inferred_spec
from hotlap.data.recorded.tape import Tape
from hotlap.distributed.group import LearnerGroup
from hotlap.envs.spec import INFERRED, Spec
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError
from hotlap.evaluation.held_out import ERROR, HeldOut, held_out_games
from hotlap.nn.policy import Policy, resolve_model
from hotlap.ops.randomness import derive_seed
from hotlap.store.folder import RunFolder
from hotlap.training.display import Display
from hotlap.training.loop import Callbacks, Loop, Source
from hotlap.training.resolving import Placement
from hotlap.training.sources import Environments

MEASUREMENTS = 20  # A run measures its held-out error this often, besides at its start and at each evaluation.
MIXING = 8  # By default, a batch of data has this many times the slots of a rollout, and as many times fewer steps.


def well_mixed(config: RunConfig) -> RunConfig:
    """Draw a batch from more episodes than acting would, unless memory needs long sequences or replay mixes them."""
    algo = config.algo
    if not config.offline or algo.needs.uses_replay or config.model.memory != "none":
        return config
    if config.num_envs != "auto" or "horizon" in algo.model_fields_set or algo.horizon % MIXING:
        return config
    shorter = algo.model_copy(update={"horizon": algo.horizon // MIXING})
    return config.model_copy(update={"num_envs": MIXING * algo.default_num_envs, "algo": shorter})


class Recording:
    """A stage's `data`, from reading it to handing it to the algorithm."""

    def __init__(self, config: RunConfig, target: Target) -> None:
        self._name, self._seed = str(config.data), derive_seed(config.seed, "data")
        with naming_data(self._name):
            target.inputs.require_unchanged("data", self._name, files_of(self._name))
            self._whole = read_dataset(self._name)
        self._offline = config.offline or not config.algo.needs.uses_replay  # Without replay, its imitation reads it.
        self._share = config.held_out if self._offline else 0.0
        self.nbytes = self._whole.nbytes

    def spec(self, config: RunConfig, target: Target) -> Spec:
        """Return the spaces of a stage that never acts. A target is made to read its own, and is not even reset."""
        if target.name == NO_TARGET:
            with naming_data(self._name):
                spec = self._whole.spec or inferred_spec(self._whole)
        else:
            with target.opened(config.env, 1) as env:
                spec = env.spec
        return spec.model_copy(update={"agents": 1, "recorded": True, "masked": has_masks(self._whole, spec)})

    def as_environments(
        self, config: RunConfig, placement: Placement, target: Target, group: LearnerGroup
    ) -> Environments:
        """Describe the slots that read the data, in place of opening environments."""
        whole = self.spec(config, target).model_copy(update={"slots": placement.num_envs})
        own = whole.model_copy(update={"slots": group.shard_size(whole.slots)}) if placement.sharded else whole
        seed = derive_seed(config.seed, "learner", group.rank) if placement.sharded else config.seed
        return Environments(inline=None, pool=None, spec=own, whole=whole, agent_time_limit=None, seed=seed)

    def check(self, spec: Spec, groups: Iterable[str]) -> None:
        """Refuse data that lies outside the spaces, keep only those observation groups, and set episodes aside."""
        with naming_data(self._name):
            self._whole = fitted(self._whole, spec, groups)
        self._learned, self._held = self._whole.split(self._share)

    def fit(self, config: RunConfig, policy: Policy) -> RunConfig:
        """Check the data against the policy's spaces, and return the config with a replay buffer that holds it all."""
        self.check(policy.spec, policy.groups)
        # An episode that was cut short takes a row for its last observation, and so does each slot's stretch.
        rows = self._learned.steps + int((~self._learned.terminated).sum()) + policy.spec.slots
        room, given = config.algo.resolved_for(policy, config.steps).needs.replay_rows, config.algo.needs.replay_rows
        if not room or given >= rows:
            return config
        if "algo.buffer_size" in config.changes or not hasattr(config.algo, "buffer_size"):
            raise ConfigError(
                f"algo.buffer_size={room} is too small for data={self._name}, which takes {rows:,} rows. Leave the "
                "setting out, and the buffer is sized for it."
            )
        size = max(room, rows) if config.offline else room + rows
        return config.model_copy(update={"algo": config.algo.model_copy(update={"buffer_size": size})})

    def source(self, config: RunConfig, envs: Environments, policy: Policy, accel: Accelerator) -> Source:
        """Return the source of a stage that never acts."""
        tape = Tape(self._learned, policy.to(accel.device), accel.device, self._seed)
        return RecordedSource(tape, policy, config.algo.needs, accel, envs.whole.slots, self._seed)

    def attach(self, loop: "RecordedLoop") -> None:
        """Have the loop fill any replay buffer before its first batch, and measure the held-out error."""
        algorithm, device = loop.algorithm, loop.algorithm.accel.device
        if loop.config.algo.needs.replay_rows:
            tape = Tape(self._learned, algorithm.policy, device, self._seed)
            batches = tape.once_through(algorithm.policy.spec.slots, getattr(loop.config.algo, "n_step", 1))
            loop.source = Preloading(loop.source, algorithm, batches)
        if len(self._held.starts):
            loop.held_out = HeldOut(self._held, algorithm.policy, device)
        loop.summary = self.summary(algorithm.policy.spec)

    def summary(self, spec: Spec) -> str:
        def size(data: Dataset) -> str:
            return f"{data.steps:,} steps in {len(data.starts):,} episode{'s' * (len(data.starts) != 1)}"

        text = f"{'Learning from' if self._offline else 'Filling replay with'} {size(self._learned)} of {self._name}."
        if len(self._held.starts):
            text += f" Held out: {size(self._held)}."
        elif self._share:
            text += " That leaves none to hold out. If it has several, mark where each ends in 'timeouts'."
        if spec.deployment.get(INFERRED):
            text += f"\nWith no target, the spaces are inferred from the data: {described(spec)}."
        return text


def check_data(config: RunConfig, target: Target) -> str:
    """Refuse what training would refuse of a run's data, and otherwise say how it would be used."""
    recording = Recording(config, target)
    spec = recording.spec(config, target)
    model = resolve_model(config.model, spec, config.algo.networks)
    recording.check(spec, (*(model.actor_groups or ()), *(model.critic_groups or ())))
    return recording.summary(spec)


def measure_on_held_out_games(loop: "RecordedLoop", target: Target) -> None:
    """Have the loop of a stage that replays recorded games measure its accuracy on some that it never reads."""
    config, policy = loop.config, loop.algorithm.policy
    with target.opened(config.env, 1) as env:
        assert isinstance(env, Tables)
        env.take_share(0, 1, config.held_out)
        games = held_out_games(env)
    if games is None:
        loop.summary = "No game is held out." + " There are too few." * bool(config.held_out)
    else:
        loop.held_out = HeldOut(games, policy, loop.algorithm.accel.device)
        loop.summary = f"Holding out {config.held_out:.0%} of the games, and measuring on {games.steps:,} decisions."


class Preloading:
    """A source that first gives an algorithm's empty replay buffer all of the recorded batches.

    That waits for the first batch, as only then is it known whether a checkpoint has restored the buffer.
    """

    synchronized = True  # Learners with replay all get the same batches, so the first can always save.

    def __init__(self, source: Source, algorithm: Algorithm, batches: Iterator[Batch]) -> None:
        self.inner, self._algorithm = source, algorithm
        self._batches: Iterator[Batch] | None = batches

    def next(self) -> Batch:
        batches, self._batches = self._batches, None
        if batches is not None and self._algorithm.preload(batches):
            return replace(self.inner.next(), continues=False)
        return self.inner.next()

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.inner.call_envs(name, args, kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)


class RecordedLoop(Loop):
    """The loop of a stage with recorded data. Without evaluations, a clone is best at its least held-out error.

    Any other algorithm departs from poor recorded actions as it improves. It has no score, so its best is its last.
    """

    held_out: Callable[[], dict[str, float]] | None = None
    summary = ""

    def run(self, folder: RunFolder, display: Display, callbacks: Callbacks = lambda metrics: True) -> None:
        display.say(self.summary)
        super().run(folder, display, callbacks)

    def _evaluated(self, since: int) -> dict[str, float]:
        results, progress, total = super()._evaluated(since), self.progress, self.config.steps
        due = not since or progress.step * MEASUREMENTS // total > since * MEASUREMENTS // total
        if self.held_out is None or not (due or results):
            return results
        errors = self.held_out()
        if self._evaluate is None and self.config.algo.needs.teacher:
            progress.score, self.save_requested = -errors[ERROR], True
        return results | errors
