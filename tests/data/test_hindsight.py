import itertools
from collections import Counter
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
import hypothesis
import numpy as np
import pytest
import torch
from goal_envs import DeclaredPath, Line, Path, goal_space, hindsight
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import as_on_an_accelerator, slow
from hypothesis import strategies as st

from hotlap.data.goal_endings import GoalEndings
from hotlap.data.replay import map_rows
from hotlap.data.ring import Ring


def drawn(algorithm, count=2000):
    return counted(algorithm.replay.sample(count, torch.Generator().manual_seed(0)))


def each_once(replay):
    """Read every choice of a step and a goal once, as `compute_reward` on single rows would be slow for so many."""
    chosen = replay.choose(torch.empty(40_000, dtype=torch.int64), torch.Generator().manual_seed(0)).numpy()
    rows = replay.empty(len(chosen := np.unique(chosen)))
    replay.read(chosen, map_rows(torch.Tensor.numpy, rows))
    return set(counted(rows))


def counted(rows):
    """Count each (observation, goal, reward, discount, next observation). The last is -1 where it doesn't count."""
    assert torch.equal(rows.obs["desired_goal"], rows.next_obs["desired_goal"])
    successor = torch.where(rows.discount > 0, rows.next_obs["observation"][:, 0], -1)
    columns = [rows.obs["observation"][:, 0], rows.obs["desired_goal"][:, 0], rows.reward, rows.discount, successor]
    return Counter(map(tuple, torch.stack(columns, 1).tolist()))


def filled(make_env, batches=2, **settings):
    collector, algorithm = hindsight(make_env, **settings)
    for _ in range(batches):
        algorithm.observe(collector.next())
    return algorithm


def relabelled(make_env, **settings):
    return set(drawn(filled(make_env, her_fraction=1.0, **settings)))


# Each episode goes from place 0 to 3, and gamma is 0.5. Two steps are summed.
GOES_ON = {(0, 1, -0.5, 0.25, 2), (0, 2, -1, 0.25, 2), (0, 3, -1.5, 0.25, 2), (1, 2, -0.5, 0.25, 3)}
GOES_ON |= {(1, 3, -1, 0.25, 3), (2, 3, 0, 0.5, 3)}
FALLS = {(0, 1, -0.5, 0.25, 2), (0, 2, -1, 0.25, 2), (0, 3, -1.5, 0.25, 2), (1, 2, -0.5, 0, -1)}
FALLS |= {(1, 3, -1, 0, -1), (2, 3, 0, 0, -1)}
STOPS = {(0, 1, 0, 0, -1), (0, 2, -1, 0, -1), (0, 3, -1.5, 0.25, 2), (1, 2, 0, 0, -1), (1, 3, -1, 0, -1)}
STOPS |= {(2, 3, 0, 0, -1)}


@pytest.mark.parametrize(
    ("make_env", "expected"),
    [
        (Path, GOES_ON),
        (partial(Path, goal=2), GOES_ON),
        (partial(Path, ending="terminated"), FALLS),
        (partial(DeclaredPath, ending="terminated"), FALLS),
        (partial(DeclaredPath, stops=True), STOPS),
        (partial(Path, goal=3, stops=True), STOPS),
    ],
)
def test_two_step_returns_by_hand(make_env, expected):
    assert relabelled(make_env, n_step=2) == expected


class Ahead(Path):
    """Only the place after the goal reaches it, so a step's own outcome is not a goal that it has reached."""

    def step(self, action):
        obs = super().step(action)[0]
        reward = float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}))
        return obs, reward, reward == 0, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal + 1).all(-1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal + 1).all(-1)


def in_mode(make_env, mode, kind=SyncVectorEnv):
    return make_env if mode is None else partial(kind, [make_env] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    "settings",
    [
        *({"mode": mode} for mode in (None, *AutoresetMode)),
        slow({"mode": AutoresetMode.SAME_STEP, "kind": AsyncVectorEnv}),
        slow({"mode": None, "subprocesses": True}),
    ],
)
def test_a_termination_by_the_original_goal_bootstraps_from_its_last_observation(settings):
    settings = dict(settings)
    subprocesses = settings.pop("subprocesses", False)
    with ExitStack() as stack:
        make_env = in_mode(partial(Ahead, places=(0, 1, 5), goal=4), **settings)
        found = set(drawn(filled(make_env, subprocesses=subprocesses, stack=stack)))
    original = {(0, 4, -1, 0.5, 1), (1, 4, 0, 0, -1)}
    assert found == original | {(0, 1, -1, 0.5, 1), (0, 5, -1, 0.5, 1), (1, 5, -1, 0.5, 2)}


def test_an_unfinished_episode_takes_its_goals_and_rewards_from_the_steps_so_far():
    found = relabelled(Path, batches=1, horizon=2, n_step=3)
    assert found == {(0, 1, -0.5, 0.25, 2), (0, 2, -1, 0.25, 2), (1, 2, 0, 0.5, 2)}


def test_four_in_five_are_relabelled_uniformly_over_the_future():
    counts = drawn(filled(in_mode(Path, AutoresetMode.NEXT_STEP), horizon=8), 30_000)
    shares = {row[:2]: count / 10_000 for row, count in counts.items()}
    future = {(step, goal): 0.8 / (3 - step) for step in range(3) for goal in range(step + 1, 4)}
    assert shares == pytest.approx(future | {(step, 9): 0.2 for step in range(3)}, abs=0.02)


def test_the_paths_for_an_accelerator_draw_the_same():
    """There, observations are kept in tensors, and all else stays on the host."""
    collector, dqn = hindsight(partial(DeclaredPath, stops=True), n_step=2, her_fraction=1.0)
    with as_on_an_accelerator():
        dqn.replay._observations = Ring(dqn.replay._observations.empty(0), 1000)
    batch = collector.next()
    with as_on_an_accelerator():
        dqn.replay.add(batch)
        assert set(drawn(dqn)) == STOPS


class Wander(gym.Env):
    """A random walk that may fall, pays for its effort through `info`, and writes down its episodes.

    It observes a serial number. An episode is its goal and its steps, each (serial, next serial, place, effort, fell).
    """

    observation_space = goal_space(spaces.Box(-1e6, 1e6, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, episodes, serials, stops, limit):
        self.episodes, self.serials, self.stops, self.limit = episodes, serials, stops, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.steps = 0, int(self.np_random.integers(-2, 3)), []
        self.episodes.append((self.goal, self.steps))
        return self.observe(), {}

    def step(self, action):
        self.place += int(self.np_random.integers(-1, 2))
        before, obs, reached = self.serial, self.observe(), self.place == self.goal
        effort, fell = self.np_random.integers(2) / 4, not reached and self.np_random.random() < 0.1
        self.steps.append((before, self.serial, self.place, effort, fell))
        ends = fell or (reached and self.stops), len(self.steps) == self.limit
        return obs, reached - 1 - effort, *ends, {"effort": effort} if effort else {}

    def observe(self):
        self.serial = next(self.serials)
        values = {"observation": self.serial, "achieved_goal": self.place, "desired_goal": self.goal}
        return {name: np.array([value], np.float32) for name, value in values.items()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[0] == desired_goal[0]) - 1 - info.get("effort", 0)


class DeclaredWander(Wander):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) & self.stops


def slowly_relabelled(steps, goal, stops, n):
    """The transition from the first of an episode's remaining steps, one step at a time."""
    total, discount = 0.0, 1.0
    for _, successor, place, effort, fell in steps[:n]:  # noqa: B007
        total += discount * ((place == goal) - 1 - effort)
        discount *= 0.5
        if fell or (stops and place == goal):
            return steps[0][0], goal, total, 0, -1
    return steps[0][0], goal, total, discount, successor


@hypothesis.settings(max_examples=16)
@hypothesis.given(
    st.sampled_from([(Wander, False), (Wander, True), (DeclaredWander, False), (DeclaredWander, True)]),
    st.sampled_from([None, *AutoresetMode]),
    st.tuples(st.integers(1, 4), st.integers(1, 5), st.sampled_from([1, 3, 7, 99]), st.integers(0, 40)),
    st.sets(st.integers(1, 12), max_size=2),
    st.integers(0, 999),
)
def test_every_transition_of_any_history_is_that_of_a_slow_reference(task, mode, sizes, restarts, seed):
    (kind, stops), (n, horizon, limit, spare), episodes = task, sizes, []
    make_env = in_mode(partial(kind, episodes, itertools.count(), stops, limit), mode)
    settings = {"copies": 2, "horizon": horizon, "n_step": n, "buffer_size": 4 * (horizon + n) + spare}
    collector, dqn = hindsight(make_env, **settings)
    collector._seed = seed
    collector.restart_episodes()
    for number in range(30 // horizon):
        if number in restarts:  # This is what resuming does, with an environment that can't save its state.
            collector.load_state_dict(collector.state_dict())
            saved, dqn = dqn.replay.state_dict(), hindsight(make_env, **settings)[1]
            dqn.replay.load_state_dict(saved)
        dqn.replay.add(collector.next())

    if kind is Wander:  # Without `compute_terminated`, only a real success shows that the goal ends episodes.
        stops = stops and any(steps[-1][2] == goal for goal, steps in episodes if steps)
    found, expected = each_once(dqn.replay), set()
    kept = {row[0] for row in found}
    for goal, steps in episodes:
        for start in (index for index, step in enumerate(steps) if step[0] in kept):
            assert all(step[0] in kept for step in steps[start:])
            goals = {goal, *(step[2] for step in steps[start:])}
            expected |= {slowly_relabelled(steps[start:], each, stops, n) for each in goals}
    assert found == expected
    # A step takes two rows at most, and the oldest batch may have left only its last observations.
    assert len(kept) == len(dqn.replay) >= min(settings["buffer_size"] // 2 - 2 * horizon - 2, 24)


def test_the_goal_is_taken_to_end_episodes_only_on_evidence():
    endings, rewards = GoalEndings(), np.array([-0.5, -0.25, -0.125, 0])

    def after(going_on, ending):
        endings.observe(np.float32(going_on), np.float32(ending), np.zeros(len(ending)))
        return endings.succeeded(rewards).tolist()

    assert after([-2, -0.25], [-3, -0.125]) == [False] * 4  # A dense reward may be high at a fall by chance.
    assert after([-1], [-0.125] * 7) == [False, False, True, True]
    assert after([-0.125], []) == [False] * 4
    assert after([], [0]) == [False, False, False, True]
    assert after([0], [0]) == [False] * 4


class Mixed(Path):
    """Its goals are nested, and of every discrete kind."""

    parts = spaces.Dict(cell=spaces.Discrete(9, start=1), more=spaces.Tuple([spaces.MultiBinary(2)]))
    observation_space = goal_space(parts, spaces.Box(0, 9, (1,)))

    def observe(self):
        achieved, desired = ({"cell": n + 1, "more": (np.int8([n % 2, 1]),)} for n in (self.steps, self.goal))
        return {"observation": np.float32([self.steps]), "achieved_goal": achieved, "desired_goal": desired}

    def compute_reward(self, achieved_goal, desired_goal, info):
        differ = achieved_goal["more"][0] ^ desired_goal["more"][0]  # This fails on floats.
        return 0.0 if achieved_goal["cell"] == desired_goal["cell"] and not differ.any() else -1.0


def test_nested_and_discrete_goals_are_replaced_whole_even_if_the_policy_ignores_the_achieved_one():
    model = {"actor_groups": ("observation", "desired_goal/cell", "desired_goal/more/0")}
    rows = filled(partial(Mixed, goal=8), model=model).replay.sample(500, torch.Generator().manual_seed(0))
    columns = [rows.obs["observation"][:, 0], rows.obs["desired_goal/cell"], rows.next_obs["desired_goal/more/0"][:, 0]]
    found = set(map(tuple, torch.stack([*columns, rows.reward], 1).tolist()))
    pairs = [(step, goal) for step in range(3) for goal in (*range(step + 1, 4), 8)]
    assert found == {(step, goal + 1, goal % 2, (goal == step + 1) - 1) for step, goal in pairs}


def test_a_constant_goal_is_normalised_with_the_goals_that_replace_it():
    collector, dqn = hindsight(Path)
    dqn.run_iteration(collector.next(), 0.0)
    normalizer = dqn.policy.input_of["desired_goal"].normalizer
    # Half of what it has counted is the goal 9, and the rest is 1, 2 and 3, of which 3 is only a last observation.
    assert normalizer.center.item() == pytest.approx(5.5)
    assert normalizer.gain.item() == pytest.approx(np.std([9, 9, 9, 1, 2, 3]) ** -1)


@pytest.mark.parametrize(("goal", "largest"), [(50, 2), (0.9, 1)])
def test_rewards_are_scaled_by_what_relabelled_goals_pay(goal, largest):
    """The far goal never pays, so nothing shows that a goal ends the episode, and staying at one is worth 1 / 0.5."""
    sac = filled(partial(Line, True, goal), name="fastsac", horizon=32)
    assert sac.policy.return_scale.unit.item() == pytest.approx(largest / 10)
    assert sac.policy.twins.stretch * sac.policy.twins.limit >= 20
