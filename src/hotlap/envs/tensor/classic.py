"""Gymnasium's five classic-control tasks as `TensorEnv`s, which `batched:ID` names.

They have Gymnasium's constants, spaces and options, so a policy moves freely between the two. They compute in float32.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from torch import Tensor

from hotlap.envs.spec import ContinuousAction, DiscreteAction, Group
from hotlap.envs.tensor.env import TensorEnv
from hotlap.envs.tensor.noise import Noise
from hotlap.envs.tensor.stepper import State
from hotlap.settings import Count, Real, Settings


class ClassicTask(TensorEnv):
    """The state has one number [num_envs] for each name in `variables`, in the order of Gymnasium's own state."""

    id: ClassVar[str]
    variables: ClassVar[tuple[str, ...]]
    Config: ClassVar[type[Settings]]

    def __init__(self, config: Any, num_envs: int) -> None:
        self.config, self.num_envs, self.time_limit = config, num_envs, config.max_episode_steps
        self._canvas: Any = None

    def observe(self, state: State) -> Tensor:
        return torch.stack([state[name] for name in self.variables], 1)

    def render(self) -> np.ndarray:
        return self._draw("rgb_array")

    def show(self) -> bool:
        self._draw("human")
        return True

    def _draw(self, mode: str) -> Any:
        """Let Gymnasium's environment draw the first slot's state."""
        if self._canvas is None:
            self._canvas = gymnasium.make(self.id, render_mode=mode).unwrapped
            self._canvas.reset(seed=0)
        self._canvas.state = np.array([float(self.state[name][0]) for name in self.variables])
        return self._canvas.render()

    def close(self) -> None:
        if self._canvas is not None:
            self._canvas.close()

    def _state_of(self, *values: Tensor) -> State:
        return dict(zip(self.variables, values, strict=True))


class CartPole(ClassicTask):
    """Balance a pole on a cart by pushing the cart left or right (Barto, Sutton and Anderson, 1983)."""

    id, variables, frames_per_second = "CartPole-v1", ("position", "velocity", "angle", "spin"), 50
    observations, action = Group(shape=(4,)), DiscreteAction(classes=2)

    class Config(Settings):
        max_episode_steps: Count = 500
        sutton_barto_reward: bool = False

    def start(self, noise: Noise) -> State:
        return {name: noise.uniform(low=-0.05, high=0.05) for name in self.variables}

    def transition(self, state: State, action: Tensor, noise: Noise) -> tuple[Any, ...]:
        gravity, pole_mass, total_mass, half_length, seconds = 9.8, 0.1, 1.1, 0.5, 0.02
        position, velocity, angle, spin = state.values()
        sin, cos, force = angle.sin(), angle.cos(), 20.0 * action - 10.0
        # This would be the cart's acceleration if the pole's turning didn't speed up.
        push = (force + pole_mass * half_length * spin.square() * sin) / total_mass
        turning = (gravity * sin - push * cos) / (half_length * (4 / 3 - pole_mass / total_mass * cos.square()))
        acceleration = push - pole_mass * half_length / total_mass * turning * cos
        position, angle = position + seconds * velocity, angle + seconds * spin
        fell = (position.abs() > 2.4) | (angle.abs() > math.radians(12))
        reached = self._state_of(position, velocity + seconds * acceleration, angle, spin + seconds * turning)
        return reached, 0.0 - fell.float() if self.config.sutton_barto_reward else 1.0, fell


class Pendulum(ClassicTask):
    """Swing up a rod of unit mass and length with a weak motor, and hold it upright, where its angle is zero."""

    id, variables, frames_per_second = "Pendulum-v1", ("angle", "spin"), 30
    observations, action = Group(shape=(3,)), ContinuousAction.between([-2.0], [2.0])

    class Config(Settings):
        max_episode_steps: Count = 200
        g: Real = 10.0

    def start(self, noise: Noise) -> State:
        return self._state_of(noise.uniform(low=-math.pi, high=math.pi), noise.uniform(low=-1.0, high=1.0))

    def transition(self, state: State, action: Tensor, noise: Noise) -> tuple[Any, ...]:
        (angle, spin), torque, seconds = state.values(), action[:, 0], 0.05
        cost = angle.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + seconds * (1.5 * self.config.g * angle.sin() + 3 * torque)).clamp(-8, 8)
        return self._state_of(_wrapped(angle + seconds * spin), spin), -cost, False

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]], 1)


class Acrobot(ClassicTask):
    """Swing the tip of a double pendulum above a line, with a motor at the elbow only (Sutton, 1996)."""

    id, variables, frames_per_second = "Acrobot-v1", ("shoulder", "elbow", "shoulder_spin", "elbow_spin"), 15
    observations, action = Group(shape=(6,)), DiscreteAction(classes=3)

    class Config(Settings):
        max_episode_steps: Count = 500

    def start(self, noise: Noise) -> State:
        return {name: noise.uniform(low=-0.1, high=0.1) for name in self.variables}

    def transition(self, state: State, action: Tensor, noise: Noise) -> tuple[Any, ...]:
        torque = action - 1.0
        moved = _runge_kutta(lambda values: self._rates(values, torque), torch.stack(list(state.values())), 0.2)
        shoulder, elbow = _wrapped(moved[:2])
        spins = moved[2].clamp(-4 * math.pi, 4 * math.pi), moved[3].clamp(-9 * math.pi, 9 * math.pi)
        above = shoulder.cos() + (shoulder + elbow).cos() < -1
        return self._state_of(shoulder, elbow, *spins), above.float() - 1, above

    def _rates(self, values: Tensor, torque: Tensor) -> Tensor:
        """Return the rates of change of the variables [4, num_envs].

        Both links have unit length, mass and moment of inertia, with the centre of mass in the middle. The equations of
        motion are then [[3.5 + cos e, c], [c, 1.25]] @ accelerations = torques, where c = 1.25 + cos(e) / 2 for the
        elbow's angle e.
        """
        shoulder, elbow, shoulder_spin, elbow_spin = values
        gravity, bend, cos = 9.8, 0.5 * elbow.sin(), elbow.cos()
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        weight = 0.5 * gravity * (shoulder + elbow).sin()
        at_shoulder = bend * elbow_spin * (elbow_spin + 2 * shoulder_spin) - 1.5 * gravity * shoulder.sin() - weight
        at_elbow = torque - bend * shoulder_spin.square() - weight
        determinant = 1.25 * inertia - coupling.square()
        shoulder_rate = (1.25 * at_shoulder - coupling * at_elbow) / determinant
        elbow_rate = (inertia * at_elbow - coupling * at_shoulder) / determinant
        return torch.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate])

    def observe(self, state: State) -> Tensor:
        shoulder, elbow, *spins = state.values()
        return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins], 1)


class Valley(ClassicTask):
    """Rock a weak car to and fro until it climbs out of a valley to the right (Moore, 1990)."""

    variables, frames_per_second, observations = ("position", "velocity"), 30, Group(shape=(2,))

    def start(self, noise: Noise) -> State:
        position = noise.uniform(low=-0.6, high=-0.4)
        return self._state_of(position, torch.zeros_like(position))

    def _drive(self, state: State, push: Tensor, goal: float) -> tuple[State, Tensor]:
        """Return the state after the engine has added `push` to the velocity, and whether the car has arrived."""
        (position, velocity), wall = state.values(), -1.2
        velocity = (velocity + push - 0.0025 * (3 * position).cos()).clamp(-0.07, 0.07)
        position = (position + velocity).clamp(wall, 0.6)
        velocity = torch.where(position <= wall, velocity.clamp(min=0), velocity)
        return self._state_of(position, velocity), (position >= goal) & (velocity >= self.config.goal_velocity)


class MountainCar(Valley):
    """The car pushes left, coasts or pushes right, and each step costs 1."""

    id, action = "MountainCar-v0", DiscreteAction(classes=3)

    class Config(Settings):
        max_episode_steps: Count = 200
        goal_velocity: Real = 0.0

    def transition(self, state: State, action: Tensor, noise: Noise) -> tuple[Any, ...]:
        reached, arrived = self._drive(state, 0.001 * (action - 1), goal=0.5)
        return reached, -1.0, arrived


class ContinuousMountainCar(Valley):
    """The car chooses its force, which it pays for, and arriving earns 100."""

    id, action = "MountainCarContinuous-v0", ContinuousAction.between([-1.0], [1.0])

    class Config(Settings):
        max_episode_steps: Count = 999
        goal_velocity: Real = 0.0

    def transition(self, state: State, action: Tensor, noise: Noise) -> tuple[Any, ...]:
        reached, arrived = self._drive(state, 0.0015 * action[:, 0], goal=0.45)
        return reached, 100 * arrived.float() - 0.1 * action[:, 0].square(), arrived


TASKS: dict[str, type[ClassicTask]] = {
    task.id: task for task in (Acrobot, CartPole, MountainCar, ContinuousMountainCar, Pendulum)
}


def _wrapped(angle: Tensor) -> Tensor:
    """Return the same angle within ±π. Unlike a remainder, this leaves all the digits of one that is there already."""
    return angle - math.tau * (angle / math.tau).round()


def _runge_kutta(rates: Callable[[Tensor], Tensor], values: Tensor, seconds: float) -> Tensor:
    """Integrate over `seconds` in one step of the classical fourth-order method."""
    first = rates(values)
    second = rates(values + seconds / 2 * first)
    third = rates(values + seconds / 2 * second)
    fourth = rates(values + seconds * third)
    return values + seconds / 6 * (first + 2 * (second + third) + fourth)
