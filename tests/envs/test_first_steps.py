from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import TINY, engine
from toys import Scripted

import hotlap
from hotlap import ConfigError
from hotlap.envs.checks.first_steps import WATCHED_STEPS


class Gauge(gym.Env):
    """Shows plain noise, and then `reading(u, age)`, where u is uniform from -1 to 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, reading, dtype=np.float64, length=4, noise=9):
        self.reading, self.length, self.noise = reading, length, noise
        self.observation_space = spaces.Box(-(2**53), 2**53, (2,), dtype)

    def _observe(self):
        noise, u = self.np_random.uniform(-1, 1, 2)
        return np.array([self.noise * noise, self.reading(u, self.age)], self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        self.age += 1
        return self._observe(), 0.0, False, self.age == self.length, {}


def grid(u, age):
    return 5e6 + 0.1 * u


def watch(make_env, **settings):
    collector, _ = engine(make_env, horizon=WATCHED_STEPS, **settings)
    collector.next()
    return collector


@pytest.mark.parametrize(
    ("make_env", "remedy"),
    [
        (partial(Gauge, grid), r"Subtract an offset, such as 5000000,"),
        (partial(SyncVectorEnv, [partial(Gauge, grid)] * 4), "Subtract"),
        (partial(Gauge, lambda u, age: 48.137 + 1e-6 * u), "Subtract"),
        (partial(Gauge, lambda u, age: 1_700_000_000 + age, np.int64, length=1000), "Subtract"),
        (partial(Gauge, lambda u, age: 1.7e9 + 0.02 * age), "Subtract"),
        (partial(Gauge, lambda u, age: 1 + 1e-9 * u, noise=0), "Subtract"),
        (partial(Gauge, lambda u, age: 1e-50 * u), "smaller unit"),
    ],
)
def test_an_element_that_float32_would_lose_is_refused_with_its_remedy(make_env, remedy):
    with pytest.raises(ConfigError, match=f"'obs', element 1, varies from .*float32.*{remedy}"):
        watch(make_env)


@pytest.mark.parametrize(
    "reading",
    [
        lambda u, age: 5e6 + 500 * u,
        lambda u, age: 5e6 + 0.1,
        lambda u, age: 5e6 + 0.1 + 1e-9 * u,
        lambda u, age: 2**24 + 2 * (u > 0),
        lambda u, age: np.cos(1e-4 * u),
        lambda u, age: 1e-12 * u,
        lambda u, age: np.exp(-200 + 50 * u),
    ],
    ids=["wide", "constant", "last digits", "exact", "cosine", "small", "tail"],
)
def test_ordinary_float64_passes_and_is_then_no_longer_watched(reading, caplog):
    collector = watch(partial(Gauge, reading))
    assert collector._first_steps is None and not collector.env.unrounded and not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Ant", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum", "Pusher"])
def test_mujoco_passes(name):
    pytest.importorskip("mujoco")
    assert watch(partial(gym.make, f"{name}-v5"), copies=1)._first_steps is None


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_training_stops_on_its_first_steps_with_no_step_of_its_own(algo):
    ages = []
    with pytest.raises(ConfigError, match="element 1"):
        make_env = partial(Gauge, lambda u, age: ages.append(age) or grid(u, age))
        hotlap.train(make_env, num_envs=4, algo={"name": algo, "horizon": 8}, compile="off", quiet=True)
    assert np.count_nonzero(ages) == 4 * 8


def offset(number, step):
    step.obs["secret"] = step.obs["secret"].double() + torch.tensor([0, 1e9])


def test_tensors_are_judged_too_but_only_in_groups_that_are_read():
    with pytest.raises(ConfigError, match="'secret', element 1"):
        watch(partial(Scripted, offset))
    assert watch(partial(Scripted, offset), model={"actor_groups": "seen", "critic_groups": "seen"}).finished[0] > 0


def test_a_run_that_is_past_its_first_steps_goes_on():
    hotlap.train(partial(Gauge, lambda u, age: u), **TINY, steps=32, out="run")
    agent = hotlap.resume("run", partial(Gauge, grid), steps=96, quiet=True)
    assert agent.state_dict()["inputs.0.normalizer.moments.count"] == 96


def test_fractions_in_a_group_of_bytes_are_refused():
    env = Scripted(lambda _, step: step.obs.update(seen=torch.full((4, 3), 0.5)))
    env.spec = env.spec.model_copy(update={"observations": {"seen": hotlap.Group(shape=(3,), dtype="uint8")}})
    with pytest.raises(ConfigError, match=r"'seen' holds 0\.5, which doesn't fit the spec's uint8"):
        engine(lambda: env)[0].next()


class Sheet(Gauge):
    """Is large enough to be taken for a stack of depth images."""

    def __init__(self, first_column):
        super().__init__(None)
        self.observation_space, self.scales = spaces.Box(0, np.inf, (2, 16, 16)), np.r_[first_column, np.ones(15)]

    def _observe(self):
        return np.float32(self.np_random.random((2, 16, 16)) * self.scales)


def test_a_large_table_that_passes_for_an_image_is_refused_unless_it_is_read_as_numbers():
    with pytest.raises(ConfigError, match=r"columns 0 and 1 differ in scale.*model\.cnn\.groups=\[\]"):
        engine(partial(Sheet, 1e4))[0].next()
    assert engine(partial(Sheet, 1e4), model={"cnn": {"groups": []}})[0].next().steps == 32
    assert engine(partial(Sheet, 10))[0].next().steps == 32


def test_what_is_odd_but_harmless_gives_one_warning_each(caplog):
    def make_env():
        env = Gauge(lambda u, age: 7.0, noise=1)
        env.observation_space, env.action_space = spaces.Box(-1, 1, (2,)), spaces.Box(0, np.inf, (1,))
        return env

    hotlap.train(make_env, **TINY, steps=96)
    assert caplog.text.count("element 1, is outside its space: it is 7, not within -1 to 1") == 1
    assert caplog.text.count("is unbounded") == 1


class Shown(gym.Env):
    """Shows samples of a space, or uniform numbers times `units`."""

    action_space = spaces.Discrete(3)

    def __init__(self, space, units=None):
        self.observation_space, self.units = space, units

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        space = self.observation_space
        return space.sample() if self.units is None else self.units * self.np_random.random(space.shape), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


SPEED, LEGAL = spaces.Box(-1, 1, (2,)), spaces.MultiBinary(3)


def flattened(**parts):
    return gym.wrappers.FlattenObservation(Shown(spaces.Dict(parts)))


def raw(shape, units):
    return Shown(spaces.Box(-np.inf, np.inf, shape, np.float64), np.array(units))


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (partial(flattened, speed=SPEED, critic=SPEED), "merges 'critic'"),
        (
            partial(SyncVectorEnv, [partial(flattened, speed=SPEED, privileged_obs=SPEED)] * 2),
            "merges 'privileged_obs'",
        ),
        (partial(flattened, speed=SPEED, action_mask=LEGAL), "'action_mask' looks like"),
        (partial(Shown, spaces.Dict(own=spaces.Dict(speed=SPEED, action_mask=LEGAL))), "'own/action_mask' looks like"),
        (partial(raw, (1, 5, 12), [[1], [1], [1e6], [1], [1]]), "rows 1 and 2"),
        (partial(raw, (1, 12, 5), [1, 30, 1e3, 3e4, 1e6]), "columns 0 and 2"),
        (partial(Shown, spaces.Box(np.zeros(2), np.array([1, 1e-19]), dtype=np.float64)), "element 1.*smaller unit"),
    ],
)
def test_what_the_networks_would_misread_is_refused(make_env, message):
    with pytest.raises(ConfigError, match=message):
        watch(make_env)


@pytest.mark.parametrize(
    "make_env",
    [
        partial(flattened, speed=SPEED, critical_speed=SPEED),
        partial(raw, (1, 8, 8), [[1e3]] * 4 + [[1]] * 4),
        partial(raw, (2,), [1, 1e-17]),
        partial(Shown, spaces.Box(0, 1e-19, (2,), np.float64)),
    ],
)
def test_their_harmless_likenesses_are_accepted(make_env):
    assert watch(make_env).state_dict()["env_steps"] > 0
