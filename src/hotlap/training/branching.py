"""Starting a run from a checkpoint of another, and saying what carried over."""

import logging
from collections.abc import Iterator, Set
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from hotlap.algos.base import Algorithm
from hotlap.algos.parts.transfer import StateTransfer
from hotlap.config.branching import Origin, same_algorithm
from hotlap.config.inputs import Inputs
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import Target
from hotlap.errors import ConfigError
from hotlap.nn.normalizer import ReturnScale
from hotlap.nn.policy import Policy
from hotlap.nn.transfer import rescales_actions
from hotlap.store.folder import Marker
from hotlap.store.migration import FORMAT
from hotlap.training.display import Display
from hotlap.training.launching import Learners
from hotlap.training.loop import Loop

logger = logging.getLogger(__name__)


class Branch:
    """One checkpoint of the origin. It is read whole and at once, as a run that still trains would soon remove it."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._checkpoint = origin, origin.checkpoints.take(origin.choice)
        self._progress = self._checkpoint.training["progress"]
        if self._progress["step"] == 0 and (origin.config.imitate or origin.config.earlier):
            raise ConfigError(
                f"The last stage of {origin.folder.path} has learned nothing at step 0. Branch from a later step, or "
                "from the folder of an earlier stage."
            )
        self._kept: list[str] = []
        self._lost: dict[str, str] = {}

    @contextmanager
    def assembled(self, learners: Learners, config: RunConfig, marker: Marker, display: Display) -> Iterator[Loop]:
        """Build the new run's loop, with all that it can keep of the checkpoint."""
        config = config.model_copy(update={"branch": self._origin.setting(self._progress["step"])})
        with learners.assembled(config, self._checkpoint.policy(learners.modules.encoder)) as loop:
            self._transfer(loop, learners.target, marker)
            self._report(loop.config, display)
            yield loop

    def _transfer(self, loop: Loop, target: Target, marker: Marker) -> None:
        """Give a new loop, whose policy was started from the checkpoint's, all else that still holds."""
        algorithm, config, old = loop.algorithm, loop.config, self._origin.config
        changed = _changed_keys(old.algo.model_dump(mode="json"), config.algo.model_dump(mode="json"))
        changed -= {"name"} if same_algorithm(old.algo.name, config.algo.name) else set()
        same_networks = self._finish_policy(algorithm.policy, changed, config)
        slots = int(config.num_envs) * algorithm.policy.spec.agents
        transfer = StateTransfer(
            changed=changed,
            same_networks=same_networks,
            stale_replay=self._stale_replay(config, algorithm.policy, target, marker),
            former_slots=None if slots == self._checkpoint.spec.slots else self._checkpoint.spec.slots,
            rebase=partial(algorithm._rebased, changed=changed),
            kept=self._kept,
            lost=self._lost,
        )
        loop.progress.updates = self._progress["updates"]
        loop.change_state(partial(self._state, algorithm, transfer))
        algorithm._set_exploration()
        if self._progress.get("callback_state"):
            self._lost["the callbacks' `run.state`"] = "it belongs to the old run's callbacks"

    def _report(self, config: RunConfig, display: Display) -> None:
        """Say what was kept, and warn of what was not."""
        run, _, step = str(config.branch).rpartition(":")
        display.say(
            f"Branching from step {int(step):,} of {run}. Kept: {', '.join(dict.fromkeys(self._kept))}. "
            "Episodes, the step count and schedules start anew."
        )
        if self._lost:
            losses = "; ".join(f"{what}, as {reason}" for what, reason in self._lost.items())
            logger.warning("The branch could not keep %s.", losses)

    def _state(self, algorithm: Algorithm, transfer: StateTransfer, own: Any) -> Any:
        if self._checkpoint.format < FORMAT and not transfer.same_networks:
            reason = "a run of an older format gives it only to the same networks"
        else:
            saved = self._checkpoint.training_for(algorithm)["algorithm"]
            # Another algorithm understands only the state that hotlap has laid out, by the names of its parts.
            if "name" not in transfer.changed or all(
                isinstance(each, dict) and "parts" in each for each in (own, saved)
            ):
                return transfer.merged(own, saved)
            reason = "it belongs to another algorithm"
        self._lost["the algorithm's state, with its optimiser and any replay buffer"] = reason
        return own

    def _finish_policy(self, policy: Policy, changed: Set[str], config: RunConfig) -> bool:
        """Settle the units of the critic, and return whether the policy has every weight of the checkpoint's."""
        saved, networks = self._checkpoint.weights, self._checkpoint.networks
        same = saved.keys() == policy.state_dict().keys() and all(
            torch.equal(saved[name], weights.cpu()) for name, weights in policy.named_parameters()
        )
        self._kept += ["the weights" if same else "the actor's weights", "the normalisers"]
        if not same:
            self._lost["the critic"] = "the networks differ"
        elif "twins.stretch" in saved and networks.value_range == policy.networks.value_range:
            policy.twins.stretch.copy_(saved["twins.stretch"])
        elif "twins.stretch" in saved:
            self._lost["the scale of the critic's values"] = "algo.value_range has changed"
        if rescales_actions(self._checkpoint.spec, policy.spec):
            self._lost["the offset and scale of actions"] = "this environment declares others"
        if "normalize_reward" in changed:
            policy.return_scale.load_state_dict(ReturnScale().state_dict())
            self._lost["the scale of the critic's values"] = "algo.normalize_reward has changed"
        elif getattr(config.algo, "normalize_reward", False):
            self._kept.append("the reward scale")
        return same

    def _stale_replay(self, config: RunConfig, policy: Policy, target: Target, marker: Marker) -> str | None:
        """Return why the origin's transitions are not to be learned from, or None."""
        spec, model = self._checkpoint.spec, self._checkpoint.model.resolved(self._checkpoint.spec)
        groups = dict.fromkeys((*(model.actor_groups or ()), *(model.critic_groups or ())))
        stored = [(name, spec.observations[name].dtype) for name in groups]
        if stored != [(name, policy.spec.observations[name].dtype) for name in policy.groups]:
            return "it holds other observations"
        if spec.masked and not policy.spec.masked:
            return "it holds action masks, and this environment has none"
        if config.data and self._data_has_changed(config, target):
            if config.keep_replay is True:
                raise ConfigError("keep_replay=true can't go with other data, which fills a replay buffer of its own.")
            return "the new data fills it instead"
        if config.keep_replay != "auto":
            return None if config.keep_replay else "keep_replay is off"
        if what := self._environment_change(config, target, marker):
            return f"{what} has changed, so its rewards and steps may be wrong (keep_replay=true keeps it)"
        return None

    def _data_has_changed(self, config: RunConfig, target: Target) -> bool:
        old = self._origin.config
        pins = Inputs.of(self._origin.folder).find("data", old.data), target.inputs.find("data", config.data)
        before, now = (each and sorted(each.files.values()) for each in pins)
        return before != now or old.held_out != config.held_out

    def _environment_change(self, config: RunConfig, target: Target, marker: Marker) -> str | None:
        """Name something that sets the new environment apart from the origin's."""
        old, label = self._origin.config, self._origin.folder.read_marker().environment
        if config.target != old.target or label not in (None, marker.environment):
            return "the target"
        if keys := _changed_keys(target.complete(old.env), config.env) - {"render_mode"}:
            return f"env.{min(keys)}"
        if config.opponent != old.opponent:
            return "the opponent"
        before = {(each.key, str(each.value)): each.files for each in Inputs.of(self._origin.folder).entries}
        for each in target.inputs.entries:
            if before.get((each.key, str(each.value)), each.files) != each.files:
                return f"a file of {each.key}"
        return None


def _changed_keys(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
