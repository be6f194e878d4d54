"""What every task of a legged robot shares: servos, sensors, randomisation, terms, restarts and checkpoints."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, wraps
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.mirror import Mirror, Reflection
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import ContinuousAction, Group, Spec
from hotlap.envs.tensor.noise import CountingNoise, Noise, NoiseStream
from hotlap.errors import ConfigError
from hotlap.ops.randomness import derive_seed
from hotlap.tasks.locomotion.anatomy import Anatomy
from hotlap.tasks.locomotion.camera import Camera
from hotlap.tasks.locomotion.config import CONTROL_SECONDS, LeggedConfig
from hotlap.tasks.locomotion.mirroring import asymmetry, robot_mirror
from hotlap.tasks.locomotion.robots.robot import Robot
from hotlap.tasks.locomotion.simulation.parameters import Parameters
from hotlap.tasks.locomotion.simulation.simulator import Simulator, simulation_device
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.state import State
from hotlap.tasks.locomotion.terms import rewards
from hotlap.tasks.locomotion.terms.composing import Terms
from hotlap.tasks.locomotion.terms.sensors import ACTOR, slots_together
from hotlap.tasks.locomotion.terms.settings import Observation, Termination
from hotlap.tasks.locomotion.terms.terminations import FALLS

Named = dict[str, Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


def on_its_device(method: Method) -> Method:
    """Let a method, and the terms that it calls, make new tensors on the environment's device without naming that."""

    @wraps(method)
    def wrapped(env: "LeggedEnv", *arguments: Any, **named: Any) -> Any:
        # The context slows every operation a little, so the CPU goes without.
        with nullcontext() if env.device.type == "cpu" else env.device:
            return method(env, *arguments, **named)

    return cast(Method, wrapped)


class LeggedEnv(Env):
    """A robot in each slot, whose actions are joint targets in radians.

    Besides the physics, a step has three parts, each of which is compiled: `_judge` finds the reward and the episodes
    that end, `_restart` draws new ones, and `_observe` reads the sensors. They and the methods that they call keep
    their values in `memory`, a dict of tensors [slots, ...] that stay in place, and never read one back to the host.
    """

    frames_per_second = 1 / CONTROL_SECONDS
    state_class: ClassVar[type[State]] = State
    reward_terms: ClassVar[Mapping[str, Callable[[Any], Tensor]]] = rewards.TERMS
    """The functions for the weights in `env.rewards`, by name."""
    termination_terms: ClassVar[Mapping[str, Termination]] = FALLS
    starts_on_ground = True
    """Whether a robot that restarts is moved up or down until it just touches the ground."""

    def __init__(self, robot: Robot, config: LeggedConfig, slots: int) -> None:
        self.config, self.slots, self.walker = config, slots, Walker(robot, config)
        self.device = simulation_device(config)
        self.simulates_on, self.multithreaded = self.device.type, config.backend == "mujoco"
        self._build()
        self._compiled = self._judge, self._restart, self._observe
        self.spec = self._spec()

    @on_its_device
    def _build(self) -> None:
        config, slots, walker = self.config, self.slots, self.walker
        self.simulator = self._make_simulator()
        self.robot = Anatomy(walker, self.simulator.model)
        self.parameters = Parameters(walker, self.simulator.model, self.robot, slots)
        self._scale = torch.tensor(walker.action_scale * walker.reach, dtype=torch.float32)
        self._episode_steps = round(config.episode_seconds / CONTROL_SECONDS)
        self._start_pose = torch.tensor(walker.start, dtype=torch.float32).repeat(slots, 1)
        self._everyone = torch.ones(slots, dtype=torch.bool)
        self.memory = self._shared_memory() | self._task_memory()

        self.simulator.place(self._everyone, self._start_pose, torch.zeros(slots, self.simulator.model.nv))
        self.terms = Terms(self, self.reward_terms, self._observation_terms(), self.termination_terms)
        self.memory |= self.terms.sensors.memory(slots)
        self.layout = self.terms.sensors.layout
        self._streams = self._noise_streams()

    # A task gives these.

    def _make_simulator(self) -> Simulator:
        return Simulator(self.walker, self.config.physics, self.slots)

    @abstractmethod
    def _task_memory(self) -> Named:
        """Return the task's own part of `memory`. An entry that is not [slots, ...] is changed only by `_keep`."""

    @abstractmethod
    def _observation_terms(self) -> dict[str, Observation]:
        """Return the task's observation terms, before the changes of `env.observations`."""

    @abstractmethod
    def _start(self, state: Any, noise: Noise) -> Named:
        """Return `qpos`, `qvel` and entries of `memory` for a new episode in every slot, for those that restart."""

    def _advance(self, state: Any) -> Named:
        """Return the entries of `memory` that change with time, after the physics and before the terms."""
        return {}

    def _truncated(self, state: Any) -> Tensor:
        """Tell which episodes [slots] are cut short, so that their value is bootstrapped."""
        return state.age >= self.memory["limit"]

    def _metrics(self, state: Any, fallen: Tensor, done: Tensor) -> Named:
        """Return what a step reports, each [slots]. A subclass adds to these."""
        torques, limits = state.torques.abs(), self.robot.max_torques
        return {
            "fall_rate": torch.where(done, fallen.float(), torch.nan),
            "torque_mean": torques.mean(1),
            "torque_load": (torques / limits).amax(1),
            "power": rewards.power(state),
            "joint_limit_rate": (rewards.joint_limits(state) > 0).float(),
        }

    def _carry_on(self, state: Any, fallen: Tensor, done: Tensor, noise: Noise) -> Named:
        """Return the entries of `memory` that change once a step is judged. `_start` follows, and sees them."""
        return {}

    def _actions_center(self) -> Tensor:
        """Return the angles, [joints] or [slots, joints], that an action at the standing pose sends the joints to."""
        return self.robot.home

    def _deployment(self) -> dict[str, Any]:
        """Return what a controller on the real robot needs to build observations and apply actions."""
        walker, sensors = self.walker, self.terms.sensors
        return {
            "control_hz": 1 / CONTROL_SECONDS,
            "joints": walker.joints,
            **walker.servos.deployment(),
            "home": walker.home.tolist(),
            "reach": walker.reach.tolist(),
            "action_scale": walker.action_scale,
            "observation_terms": {
                group: {name: [span.start, span.stop] for name, span in terms.items()}
                for group, terms in sensors.layout.items()
            },
            "observation_history": sensors.frames,
            "own_terms": [name for name, term in self.config.observations.items() if term and term.function],
        }

    # The rest is the same for every task.

    def _shared_memory(self) -> Named:
        slots, joints, feet = self.slots, len(self.robot.joints), len(self.robot.foot_bodies)
        periods = 1 + math.ceil(self.config.latency[1] / CONTROL_SECONDS)
        shapes = {
            **dict.fromkeys(("action", "previous_action", "joint_speeds", "joint_accelerations"), (joints,)),
            **dict.fromkeys(("foot_positions", "foot_velocities"), (feet, 3)),
            **dict.fromkeys(("air_time", "airborne"), (feet,)),
            **dict.fromkeys(("latency", "sensor_delay"), ()),
            "targets": (periods, joints),  # These are the servos' targets, newest first, which latency holds back.
            "kick": (6,),
        }
        counts = {name: torch.zeros(slots, dtype=torch.int64) for name in ("age", "limit")}
        floats = {name: slots_together(slots, *shape) for name, shape in shapes.items()}
        return floats | counts | {"first": torch.ones(slots, dtype=torch.bool)}

    def _noise_streams(self) -> dict[str, NoiseStream]:
        """Run each part that takes random numbers once, to count them."""
        before, streams = {name: values.clone() for name, values in self.memory.items()}, {}
        parts: dict[str, Callable[[Noise], Any]] = {
            "parameters": lambda noise: self.parameters.draw(self.terms.randomizers, noise),
            "restart": lambda noise: self._next_episodes(self._everyone, self._everyone, noise),
            "sensors": lambda noise: self.terms.sensors.observe(self.state(), self.memory, noise),
        }
        for name, part in parts.items():
            part(noise := CountingNoise(self.slots, self.device))
            streams[name] = NoiseStream({"uniform": 1} | noise.widths, self.slots, self.device)
        self._keep(before)
        return streams

    def _spec(self) -> Spec:
        walker, sizes = self.walker, self.terms.sensors.sizes
        low, high = map(tuple, walker.limits.T)
        scale = tuple(walker.action_scale * walker.reach)
        return Spec(
            slots=self.slots,
            observations={name: Group(shape=(size,), privileged=name != ACTOR) for name, size in sizes.items()},
            action=ContinuousAction(
                shape=walker.home.shape, low=low, high=high, offset=tuple(walker.home), scale=scale
            ),
            deployment=self._deployment(),
            **self._symmetry(),
        )

    def _symmetry(self) -> dict[str, Any]:
        """Return the spec's `mirror`, or else its `no_mirror`, which says why there is none."""
        if self._robot_mirror is None:
            return {"no_mirror": asymmetry(self.walker)}
        sensors = self.terms.sensors
        of_terms = {name: self._reflection(name) for name in sensors.terms}
        if lacking := [name for name, each in of_terms.items() if each is None]:
            return {"no_mirror": f"The observation term '{lacking[0]}' doesn't say how it looks in a `mirror`."}
        groups = {
            group: Reflection.joined(
                each for name, count in frames.items() if (each := of_terms[name]) for _ in range(count)
            )
            for group, frames in sensors.frames.items()
        }
        return {"mirror": Mirror(observations=groups, action=self._robot_mirror.joints)}

    @cached_property
    def _robot_mirror(self) -> Any:
        return robot_mirror(self.walker)

    def _reflection(self, name: str) -> Reflection | None:
        """Return the mirror of one frame of an observation term, if it has one."""
        return self.terms.sensors.reflection(name, self._robot_mirror, self.robot.leg_joints.tolist())

    def compile_steps(self, compiler: Callable[..., Any]) -> None:
        self._compiled = (
            compiler(self._judge, "the reward and termination terms"),
            compiler(self._restart, "restarting robots"),
            compiler(self._observe, "the observation terms"),
        )

    def state(self) -> Any:
        """Return the robots' state now. It keeps what it computes, so make another after a change."""
        readings, shown = self.simulator.readings, self.parameters.shown
        return self.state_class(self.robot, self.config, readings, self.memory, shown, self.simulator.ground_heights)

    @torch.no_grad()
    @on_its_device
    def reset(self, seed: int) -> Step:
        for name, stream in self._streams.items():
            stream.load_state_dict({"seed": derive_seed(seed, name), "steps": 0})
        self._randomize(self._draw("parameters"))
        self._keep(self._task_memory())
        # Nobody's episode has ended, so this leaves out `_carry_on`.
        qpos, qvel = self._begin_episodes(self._everyone, Noise(self._draw("restart")))
        self.simulator.place(self._everyone, qpos, qvel)
        if self.config.stagger:
            generator = torch.Generator().manual_seed(derive_seed(seed, "stagger"))
            cuts = torch.randint(self._episode_steps, (self.slots,), generator=generator, device="cpu")
            self.memory["limit"] -= cuts.to(self.device)
        obs, drop = self._observe(self._draw("sensors"), self._everyone[0])
        self.simulator.lower(drop)
        return Step.first(obs)

    @torch.no_grad()
    @on_its_device
    def step(self, action: Tensor) -> Step:
        (judge, restart, observe), memory, simulator = self._compiled, self.memory, self.simulator
        action = action.to(self.device, torch.float32, memory_format=torch.contiguous_format)
        # An encoder whose zero is off makes its servo stop short by as much.
        newest = action + (self._actions_center() - self.robot.home - self.parameters.shown["joint_zeros"])
        memory["targets"].copy_(torch.cat([newest[:, None], memory["targets"][:, :-1]], 1))
        simulator.kick(memory["kick"])
        simulator.step(memory["targets"], memory["latency"])

        reward, fallen, truncated, done, metrics = judge(action.contiguous())
        noise, yes = self._draw("sensors"), self._everyone[0]
        # On a GPU, asking whether any episode was truncated would make the host wait.
        final_obs = None if truncated.is_cpu and not truncated.any() else observe(noise, ~yes)[0]
        simulator.place(done, *restart(fallen, done, self._draw("restart")))
        obs, drop = observe(noise, yes)
        simulator.lower(drop)
        return Step(
            obs=obs,
            reward=reward,
            terminated=fallen,
            truncated=truncated,
            valid=self._everyone,
            final_obs=final_obs,
            metrics=metrics,
        )

    def _judge(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Named]:
        """Return the reward, which episodes terminate, are truncated and end, each [slots], and the metrics."""
        memory, state = self.memory, self.state()
        air_time = memory["air_time"] * memory["airborne"] + CONTROL_SECONDS * ~state.contacts
        self._keep(
            {
                "first": torch.zeros_like(memory["first"]),
                "age": memory["age"] + 1,
                "previous_action": memory["action"],
                "action": (action - self.robot.home) / self._scale,
                "joint_accelerations": (state.joint_speeds - memory["joint_speeds"]) / CONTROL_SECONDS,
                "foot_velocities": (state.foot_positions - memory["foot_positions"]) / CONTROL_SECONDS,
                "air_time": air_time,
                "airborne": (~state.contacts).float(),
                **self._advance(self.state()),
            }
        )
        weighted, fallen, truncated = self.terms.rewards(state), self.terms.fallen(state), self._truncated(state)
        # The reward is never negative, or falling over would be a way to stop losing.
        reward = CONTROL_SECONDS * torch.stack(list(weighted.values())).sum(0).clamp(min=0)
        metrics = self._metrics(state, fallen, done := fallen | truncated)
        return reward, fallen, truncated, done, metrics | {f"reward/{name}": each for name, each in weighted.items()}

    def _restart(self, fallen: Tensor, done: Tensor, noise: Named) -> tuple[Tensor, Tensor]:
        return self._next_episodes(fallen, done, Noise(noise))

    def _next_episodes(self, fallen: Tensor, done: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        state = self.state()
        self._keep({"kick": self.terms.kicks(state, noise), **self._carry_on(state, fallen, done, noise)})
        return self._begin_episodes(done, noise)

    def _begin_episodes(self, restarting: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Start the `memory` of the slots that `restarting` [slots] marks, and return `qpos` and `qvel` for all."""
        memory, config = self.memory, self.config
        cleared = ("age", "action", "previous_action", "joint_accelerations", "foot_velocities", "air_time", "kick")
        fresh = {name: torch.zeros_like(memory[name]) for name in cleared} | {
            "first": torch.ones_like(memory["first"]),
            "limit": torch.full_like(memory["limit"], self._episode_steps),
            "targets": self.robot.home.expand_as(memory["targets"]),
            "latency": noise.uniform(low=config.latency[0], high=config.latency[1]),
            "sensor_delay": noise.uniform(low=config.sensor_delay[0], high=config.sensor_delay[1]),
            **self._start(self.state(), noise),
        }
        qpos, qvel = fresh.pop("qpos"), fresh.pop("qvel")
        self._keep({name: where(restarting, values, memory[name]) for name, values in fresh.items()})
        return qpos, qvel

    def _observe(self, noise: Named, keep: Tensor) -> tuple[Named, Tensor]:
        """Return the groups, and how far [slots] a robot that has just restarted must move down to touch the ground.

        Unless `keep` [] is true, this is a last look at episodes that end, and leaves no trace.
        """
        drop = torch.where(self.memory["first"] & self.starts_on_ground, self.state().foot_heights.amin(1), 0)
        self.simulator.lower_readings(drop)
        state = self.state()
        groups, kept = self.terms.sensors.observe(state, self.memory, Noise(noise))
        kept |= {"joint_speeds": state.joint_speeds, "foot_positions": state.foot_positions}
        self._keep({name: torch.where(keep, values, self.memory[name]) for name, values in kept.items()})
        return groups, drop

    def _keep(self, changes: Mapping[str, Tensor]) -> None:
        """Change entries of `memory` all at once, so that a new value may be another entry's old one."""
        for name, values in [(name, values.clone()) for name, values in changes.items()]:
            self.memory[name].copy_(values)

    def _draw(self, purpose: str) -> Named:
        return {kind: values[0] for kind, values in self._streams[purpose].take(1).items()}

    def _randomize(self, draws: Named) -> None:
        self._draws = draws
        self.parameters.draw(self.terms.randomizers, Noise(draws))
        self.simulator.engine.vary(self.parameters.for_mujoco)

    def state_dict(self) -> dict[str, Any]:
        return {
            "physics": self.simulator.engine.save(),
            "memory": {name: values.clone() for name, values in self.memory.items()},
            "draws": {kind: values.clone() for kind, values in self._draws.items()},
            "streams": {name: stream.state_dict() for name, stream in self._streams.items()},
        }

    @on_its_device
    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, own = ({name: each.shape for name, each in memory.items()} for memory in (state["memory"], self.memory))
        if changed := sorted(name.rpartition("/")[2] for name, _ in saved.items() ^ own.items()):
            raise ConfigError(f"The term '{changed[0]}' has another size than when this run was saved.")
        self._keep(state["memory"])
        for name, stream in self._streams.items():
            stream.load_state_dict(state["streams"][name])
        self._randomize({kind: values.to(self.device) for kind, values in state["draws"].items()})
        self.simulator.engine.load(state["physics"])

    @cached_property
    def _camera(self) -> Any:
        return Camera(self.walker)

    def _view(self) -> tuple[np.ndarray, ...]:
        """Return what the camera shows of the first slot: its pose, and the commanded velocity for the arrow."""
        return self.simulator.qpos[0], np.zeros(3)

    def render(self) -> np.ndarray:
        return self._camera.render(*self._view())

    def show(self) -> bool:
        return self._camera.show(*self._view())

    def close(self) -> None:
        if "_camera" in vars(self):
            self._camera.close()


def where(chosen: Tensor, where_true: Tensor, where_false: Tensor) -> Tensor:
    """Choose between the rows of two tensors [slots, ...] by the booleans `chosen` [slots]."""
    return torch.where(chosen.reshape(-1, *[1] * (where_false.ndim - 1)), where_true, where_false)
