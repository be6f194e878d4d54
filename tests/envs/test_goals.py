from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from goal_envs import DeclaredPath, Line, Path, goal_space, hindsight
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward

from hotlap.envs.goals.functions import GoalFunction
from hotlap.envs.goals.task import GoalTask
from hotlap.errors import ConfigError


def in_place(achieved, desired, info):
    achieved -= desired
    return -abs(achieved).sum(-1)


@pytest.mark.parametrize(
    ("method", "is_batched"),
    [
        (lambda a, d, info: -abs(a - d).sum(-1), True),
        (lambda a, d, info: -abs(a - d).sum(1, keepdims=True), True),
        (in_place, True),
        (lambda a, d, info: -abs(a - d).sum(), False),
        (lambda a, d, info: -sum(abs(a - d)), False),  # Given a square batch, this has the right shape.
        (lambda a, d, info: -abs(a - d).sum(-1) if (a != d).any() and a[0] < 9 else 0, False),
    ],
)
def test_a_function_gives_each_row_its_own_result_however_it_was_written(method, is_batched):
    calls = []
    function = GoalFunction("compute_reward", lambda *given: calls.append(1) or method(*given))
    achieved, desired = np.random.default_rng(0).integers(2, size=(2, 40, 40))
    expected = [-np.count_nonzero(one != other) for one, other in zip(achieved, desired, strict=True)]
    assert function(achieved, achieved, [{}] * 40).tolist() == [0] * 40
    for _ in range(2):
        calls.clear()
        assert function(achieved, desired, [{}] * 40).tolist() == expected
    assert len(calls) == (1 if is_batched else 40)
    assert function(achieved[:1], desired[:1], [{}]).tolist() == expected[:1]


def test_rounding_a_goal_across_the_threshold_is_no_disagreement():
    task, none = GoalTask(Line(), Line.observation_space), np.zeros(1, bool)

    def explain(place):
        achieved, desired = ({"desired_goal": np.float32([[each]])} for each in (place, 0))
        return task.explain(achieved, desired, desired, {}, np.float32([1]), none)

    assert not explain(0.5 - 1e-12).any()
    with pytest.raises(ConfigError, match="a step paid 1 where compute_reward gives 0"):
        explain(0.5001)


def test_a_goal_that_moves_on_when_it_is_reached_is_no_disagreement():
    task = GoalTask(Line(), Line.observation_space)
    here, there = ({"desired_goal": np.float32([[each]])} for each in (1, 3))
    for before, after in ((here, there), (there, here)):
        assert not task.explain(here, before, after, {}, np.float32([1]), np.zeros(1, bool)).any()


def changed(base, **attributes):
    return type("Changed", (base,), attributes)


class Bonus(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 0.5, *rest


def doubled(obs):
    return {name: 2 * values for name, values in obs.items()}


FAR, WIDE = partial(Line, goal=50), spaces.Box(0, 9, (2,))
UNLIKE = spaces.Dict(achieved_goal=WIDE, desired_goal=spaces.Box(0, 9, (1,)))


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (partial(gym.make, "CartPole-v1"), "a Dict with 'achieved_goal' and 'desired_goal'.* observes 'obs'"),
        (changed(Path, compute_reward=None), "needs the method compute_reward.* Changed"),
        (changed(Path, observation_space=UNLIKE), "need the same space"),
        (changed(Path, observation_space=goal_space(WIDE), compute_reward=lambda _, a, d, info: info["x"]), "info.'x'"),
        (changed(Path, compute_reward=lambda _, a, d, info: (a == d)[0] - info["force"][1]), "only single numbers"),
        (changed(Path, compute_reward=lambda _, a, d, info: np.nan), "gives nan for the achieved goal"),
        (changed(DeclaredPath, compute_terminated=lambda *_: True), "did not terminate where compute_terminated does"),
        (lambda: Bonus(Path()), r"a step paid -0.5 where compute_reward gives -1, for the achieved goal \[1.\]"),
        # These two never reach their goals, so no step would give them away.
        (lambda: TransformReward(FAR(), lambda reward: 10 * reward), "TransformReward changes the rewards"),
        (lambda: TransformObservation(FAR(), doubled, None), "TransformObservation changes the goals"),
    ],
)
def test_an_environment_that_would_be_relabelled_wrongly_is_refused_by_its_first_batch(make_env, message):
    with pytest.raises(ConfigError, match=message):
        collector, dqn = hindsight(make_env)
        dqn.observe(collector.next())


def test_wrappers_serve_if_they_leave_the_goals_alone_or_bring_their_own_method():
    class Scaled(gym.RewardWrapper):
        def reward(self, reward):
            return 10 * reward

        def compute_reward(self, *given):
            return 10 * self.unwrapped.compute_reward(*given)

    def make_env():
        return TransformObservation(Scaled(Path()), lambda obs: obs | {"observation": -obs["observation"]}, None)

    collector, dqn = hindsight(make_env)
    dqn.observe(collector.next())
    assert set(dqn.replay.sample(99, torch.Generator().manual_seed(0)).reward.tolist()) == {-10, 0}


class Telling(Line):
    observation_space = goal_space(Line.observation_space["desired_goal"], spaces.Box(-99, 99, (2,), np.float64))

    def observe(self):
        return super().observe() | {"observation": np.array([self.place, self.goal])}


def test_a_copy_of_the_goal_is_refused_if_it_varies_and_is_read():
    def collect(make_env, **settings):
        collector, dqn = hindsight(make_env, horizon=32, **settings)
        for _ in range(6):
            dqn.observe(collector.next())
        return len(dqn.replay)

    with pytest.raises(ConfigError, match="'observation' holds a copy of the desired goal"):
        collect(Telling)
    assert collect(partial(Telling, goal=2.0)) == collect(Line) == 192
    assert collect(Telling, model={"actor_groups": ("achieved_goal", "desired_goal")}) == 192
