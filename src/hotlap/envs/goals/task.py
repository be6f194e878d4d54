"""What a goal environment says of any pair of goals, and the check that its steps say the same."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.envs.calls import find_method
from hotlap.envs.goals.functions import GoalFunction
from hotlap.envs.goals.groups import ACHIEVED, DESIRED, WITHOUT, goal_groups
from hotlap.envs.layouts import nested, parts_of
from hotlap.envs.protocol import ABSENT
from hotlap.envs.spaces import observation_parts, spec_from_spaces
from hotlap.errors import ConfigError

# Goals are arrays [n, ...] under the names of the desired goal's groups, even achieved ones. Infos are numbers [n].
Arrays = dict[str, np.ndarray]

TRIED_GOALS = 16
ROUNDING = 2.0**-22  # Storing two goals as float32 moves them apart by less than this share of their size.


def rows_of(arrays: Arrays, rows: Any) -> Arrays:
    return {name: values[rows] for name, values in arrays.items()}


class GoalTask:
    """Holds an environment's `compute_reward` and any `compute_terminated`, and never steps it.

    Attributes:
        groups: The achieved goal's group for each group of the desired goal.
        info_names: The keys of a step's `info` that those methods read.
    """

    def __init__(self, env: Any, space: spaces.Space) -> None:
        """`space` is that of one copy's observations."""
        spec = spec_from_spaces(space, spaces.Discrete(1), 1)
        self.groups, self._space = goal_groups(spec), copy.deepcopy(space)
        self._layout = spec.observation_layout[DESIRED]  # type: ignore[index, call-overload]
        parts: Any = observation_parts(space)[1]
        self._types = {name: np.result_type(parts[name].dtype, parts[of].dtype) for name, of in self.groups.items()}
        if (reward := _function(env, "compute_reward")) is None:
            raise ConfigError(
                f"algo.her needs the method compute_reward(achieved_goal, desired_goal, info), which "
                f"{type(env.unwrapped).__name__} and its wrappers lack. {WITHOUT}"
            )
        self._reward, self._terminated = reward, _function(env, "compute_terminated")
        names, ignores_goals = self._try_out(reward)
        if ignores_goals:
            raise ConfigError(
                f"algo.her can't relabel rewards, as compute_reward takes them from info[{min(names)!r}] whatever the "
                "goal. Compute them from its first two arguments."
            )
        if self._terminated is not None:
            more, ignores_goals = self._try_out(self._terminated)
            # What it reads may hold for the original goal alone, as `is_success` does.
            names, self._terminated = (names, None) if ignores_goals else (names | more, self._terminated)
        self.info_names = tuple(sorted(names))

    def reward(self, achieved: Arrays, desired: Arrays, info: Arrays) -> np.ndarray:
        """Return the reward [n] of steps that achieved those goals."""
        reward = self._call(self._reward, achieved, desired, info)
        if not np.isfinite(reward).all():
            row = np.isfinite(reward).argmin()
            raise ConfigError(f"compute_reward gives {reward[row]} for {self._describe(achieved, desired, row)}.")
        return reward.astype(np.float32)

    def terminated(self, achieved: Arrays, desired: Arrays, info: Arrays) -> np.ndarray:
        """Return whether `compute_terminated` ends those steps' episodes [n]. Without that method, it ends none."""
        if self._terminated is None:
            return np.zeros(_count(achieved), bool)
        return self._call(self._terminated, achieved, desired, info) != 0

    def explain(
        self, achieved: Arrays, before: Arrays, after: Arrays, info: Arrays, reward: np.ndarray, ended: np.ndarray
    ) -> np.ndarray:
        """Return which real terminations [n] `compute_terminated` accounts for. Refuse steps that it contradicts.

        `before` and `after` are the desired goals around each step. If they differ, the step may be judged by either.
        """
        explained, doubted = np.zeros(len(reward), bool), np.arange(len(reward))
        for desired in (after, before):
            given = (rows_of(achieved, doubted), rows_of(desired, doubted), rows_of(info, doubted))
            explained[doubted] = self.terminated(*given)
            wrong = ~_close(self.reward(*given), reward[doubted]) | (explained & ~ended)[doubted]
            if not len(doubted := doubted[wrong]):
                return explained
        # The environment may have judged the goals in float64, and rounding may have taken them across a threshold.
        got, desired, told = (rows_of(each, doubted) for each in (achieved, after, info))
        nearby = [(self._nudged(got, desired, side), desired, told) for side in (0, -1, 1)]
        rewards = np.array([self.reward(*each) for each in nearby])
        wrong_reward = ~_close(reward[doubted].clip(rewards.min(0), rewards.max(0)), reward[doubted])
        wrong_end = np.all([self.terminated(*each) for each in nearby], 0) & ~ended[doubted]
        for row in np.flatnonzero(wrong_reward | wrong_end)[:1]:
            clash = (
                f"a step paid {reward[doubted[row]]:g} where compute_reward gives {rewards[0, row]:g}"
                if wrong_reward[row]
                else "a step did not terminate where compute_terminated does"
            )
            raise ConfigError(
                f"algo.her would learn another task, as {clash}, for {self._describe(got, desired, row)}. They must "
                "agree, and depend on their arguments alone. A wrapper that changes rewards, goals or terminations "
                f"needs these methods of its own. {WITHOUT}"
            )
        return explained & ended

    def example_goals(self) -> tuple[Arrays, Arrays]:
        """Return random goals, achieved and desired, of which the first half are the same."""
        self._space.seed(0)
        drawn = [parts_of(self._layout, self._space[ACHIEVED].sample()) for _ in range(TRIED_GOALS)]  # type: ignore[index]
        goals = {name: np.array([each[name] for each in drawn]) for name in self.groups}
        rows = np.arange(TRIED_GOALS)
        return rows_of(goals, np.r_[rows, rows]), rows_of(goals, np.r_[rows, rows - 1])

    def _try_out(self, function: GoalFunction) -> tuple[set[str], bool]:
        """Return the keys of `info` that it reads, and whether it then gives the same for every desired goal."""
        names, (achieved, desired), results = set[str](), map(self._native, self.example_goals()), []
        for value in (0.0, 1.0):
            with suppress(ConfigError), np.errstate(all="ignore"):  # Random goals may be impossible ones.
                results.append(function(achieved, desired, [_AnyInfo(names, value)] * 2 * TRIED_GOALS).reshape(2, -1))
        return names, bool(names and results) and all(np.array_equal(*each) for each in results)

    def _call(self, function: GoalFunction, achieved: Arrays, desired: Arrays, info: Arrays) -> np.ndarray:
        infos: list[dict[str, float]] = [{}] * _count(achieved)
        if info:
            rows = zip(*(values.tolist() for values in info.values()), strict=True)
            infos = [{key: each for key, each in zip(info, row, strict=True) if each != ABSENT} for row in rows]
        return function(self._native(achieved), self._native(desired), infos)

    def _native(self, goals: Arrays) -> Any:
        """Return goals in the nesting and the types of their space."""
        return nested(self._layout, {name: goals[name].astype(kind, copy=False) for name, kind in self._types.items()})

    def _nudged(self, achieved: Arrays, desired: Arrays, side: int) -> Arrays:
        """Move the achieved goals away from the desired ones, or towards them, by as much as rounding could have."""
        moved = dict(achieved)
        for name in (name for name, kind in self._types.items() if kind.kind == "f"):
            got, wanted = achieved[name].astype(float), desired[name]
            moved[name] = got + side * np.sign(got - wanted) * ROUNDING * (abs(got) + abs(wanted))
        return moved

    def _describe(self, achieved: Arrays, desired: Arrays, row: Any) -> str:
        with np.printoptions(threshold=8, precision=4):
            got, wanted = (", ".join(str(part[row]) for part in each.values()) for each in (achieved, desired))
        return f"the achieved goal {got} and the desired goal {wanted}"


class _AnyInfo(dict):
    """Stands in for an `info` that has one value under every key, and notes which keys are read."""

    def __init__(self, read: set[str], value: float) -> None:
        super().__init__(present=True)  # so that `if info:` goes on to read it
        self._read, self._value = read, value

    def __getitem__(self, key: Any) -> float:
        self._read.add(str(key))
        return self._value

    def __contains__(self, key: Any) -> bool:
        self._read.add(str(key))
        return True

    def get(self, key: Any, default: Any = None) -> float:
        return self[key]


def _function(env: Any, name: str) -> GoalFunction | None:
    """Gymnasium-Robotics' `GoalEnv` declares the methods, but can't make a subclass implement them."""
    method = find_method(env, name)
    return None if method is None or getattr(method, "__isabstractmethod__", False) else GoalFunction(name, method)


def _count(goals: Arrays) -> int:
    return len(next(iter(goals.values())))


def _close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return abs(first - second) <= 1e-5 + 1e-4 * abs(second)
