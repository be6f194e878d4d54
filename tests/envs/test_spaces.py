import copy
from contextlib import closing
from functools import partial, reduce

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space
from helpers import TINY, assert_same_state
from toys import Echo, box

import hotlap
from hotlap import ConfigError, ContinuousAction, GuardError, MultiDiscreteAction, RunError
from hotlap.envs.adapters.adapt import adapt
from hotlap.envs.spaces import spec_from_spaces

OFFSET = spaces.Discrete(3, start=-1)
KINDS = {
    "discrete": OFFSET,
    "one class": spaces.Discrete(1, start=7),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 1]], np.int32, start=[[-5, 0], [3, 9]]),
    "multi-binary": spaces.MultiBinary([2, 3]),
    "scalar": spaces.Box(-1, 2, (), np.float32),
    "float16": spaces.Box(-1, 2, (2,), np.float16),
    "float64": spaces.Box(0.1, 0.3, (2, 1), np.float64),
    "bool": spaces.Box(0, 1, (3,), bool),
    "few integers": spaces.Box(-2, 2, (2,), np.int8),
    "bytes": spaces.Box(0, 255, (2,), np.uint8),
    "many integers": spaces.Box(-(2**31), 2**31 - 1, (2,), np.int32),
    "tuple": spaces.Tuple([OFFSET, box(2, bound=1)]),
    "tuple of one": spaces.Tuple([OFFSET]),
}
NESTED = spaces.Dict(
    {
        "arm": spaces.Tuple([OFFSET, spaces.Dict({"grip": KINDS["multi-binary"], "force": KINDS["float64"]})]),
        "keys": KINDS["multi-discrete"],
    }
)


class Sampler(gym.Env):
    """Shows samples of one space, and insists on actions from another. The reward depends on all of the action."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy(observations), actions

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        flat = spaces.flatten(self.action_space, action).astype(float)
        self.age += 1
        return self.observation_space.sample(), np.sin(flat @ np.arange(1, len(flat) + 1)), False, self.age == 3, {}


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize("space", [*KINDS.values(), NESTED], ids=[*KINDS, "nested"])
def test_every_kind_of_space_trains_and_every_action_belongs_to_it(space):
    continuous = any(hasattr(part, "low") for part in spec_from_spaces(space, space, 1).action_parts.values())
    spread = {"initial_std": 3.0} if continuous else {}  # wide enough to reach the bounds
    settings = TINY | {"model": {"hidden": [8], **spread}}
    agent = hotlap.train(partial(Sampler, space, space), **settings, steps=32)
    batch = batch_space(space, 5)
    batch.seed(0)
    assert batch.contains(agent.act(batch.sample()))
    assert hotlap.evaluate(agent, partial(Sampler, space, space), episodes=2)["length_mean"] == 3


def test_every_backend_trains_the_same_weights_on_nested_spaces():
    make_env, train = partial(Sampler, NESTED, NESTED), partial(hotlap.train, **TINY, steps=64)
    inline = train(make_env)
    assert_same_state(inline, train(make_env, subprocesses=True))
    for vector in (SyncVectorEnv, partial(AsyncVectorEnv, shared_memory=False)):
        for mode in (AutoresetMode.SAME_STEP, AutoresetMode.DISABLED):
            assert_same_state(inline, train(partial(vector, [make_env] * 4, autoreset_mode=mode)))


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_nested_observations_arrive_as_groups_named_by_their_path(vector):
    make_env = partial(Sampler, NESTED, OFFSET)
    with closing(adapt(lambda: vector([make_env] * 2), 2)) as env:
        obs = env.reset(10).obs
    shown = make_env().reset(seed=11)[0]
    (turn, hand), keys = shown["arm"], shown["keys"]
    expected = {"arm/0": turn, "arm/1/force": hand["force"], "arm/1/grip": hand["grip"], "keys": keys}
    assert obs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(obs[name][1], values, rtol=1e-6)


def test_offsets_hold_in_what_is_learned():
    agent = hotlap.train(Echo, **TINY | {"num_envs": 16, "algo": {"horizon": 8, "lr": 0.02}}, steps=1024)
    assert agent.act([-1, 0, 1]).tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("space", "image", "dtype"),
    [
        (spaces.Box(0, 255, (84, 84, 4), np.uint8), True, "uint8"),
        (spaces.Box(0, 255, (4, 84, 84, 3), np.uint8), True, "uint8"),
        (spaces.Box(0, 1, (10, 10, 4), bool), True, "bool"),
        (spaces.Box(0, 1, (10, 5)), True, "float32"),
        (box(10, 5), False, "float32"),
        (box(3, 3, 2), False, "float32"),
        (spaces.Box(0, 1e5, (4, 8, 6)), False, "float32"),
        (box(4, 10, 10), False, "float32"),
        (box(12, 7, 4), False, "float32"),
        (box(3, 60, 20), False, "float32"),
        (box(2, 4, 8, 6), False, "float32"),
        (spaces.Box(0, np.ones((4, 40, 32), np.float32) * np.arange(1, 33, dtype=np.float32)), False, "float32"),
        (spaces.Box(0, 1, (4, 8, 6)), True, "float32"),
        (spaces.Box(0, 255, (8, 8, 3)), True, "float32"),
        (spaces.Box(0, 6, (8, 8, 2), np.int64), True, "float32"),
        (spaces.Box(0, 10, (1, 8, 12)), True, "float32"),
        (spaces.Box(0, np.inf, (4, 24, 32)), True, "float32"),
        (spaces.Box(0, np.ones((48, 128, 4), np.float32) * np.float32([1, 1, 1, 20])), True, "float32"),
        (spaces.Box(0, 255, (128,), np.uint8), False, "uint8"),
    ],
)
def test_images_are_told_from_tables(space, image, dtype):
    group = spec_from_spaces(space, OFFSET, 1).observations["obs"]
    assert (group.image, group.dtype) == (image, dtype)


@pytest.mark.parametrize(("high", "kind"), [(31, MultiDiscreteAction), (32, ContinuousAction)])
def test_an_integer_box_is_a_choice_up_to_32_values(high, kind):
    assert isinstance(spec_from_spaces(OFFSET, spaces.Box(0, high, (2,), np.int64), 1).action, kind)


@pytest.mark.parametrize("role", ["Observation", "Action"])
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Text(4), "Text space.*tokens.*Transform"),
        (spaces.Dict({"a": spaces.Tuple([OFFSET, spaces.Sequence(OFFSET)])}), "a/1' is a Sequence space.*Pad"),
        (spaces.Graph(box(1), None), "Graph space.*nodes"),
        (spaces.OneOf([OFFSET, box(1)]), "OneOf space.*Tuple"),
        (spaces.Space(), "Space space.*Convert"),
        (box(0), "empty"),
        (spaces.Dict(), "empty"),
        (spaces.Dict({1: OFFSET}), "Dict key 1"),
        (spaces.Dict({"a/0": OFFSET, "a": spaces.Tuple([OFFSET])}), "both called"),
        (spaces.Discrete(2**20 + 1), "limit is 1,048,576"),
        (spaces.Tuple([OFFSET] * 257), "256 parts"),
        (reduce(lambda inner, _: spaces.Tuple([inner]), range(17), OFFSET), "16 deep"),
    ],
)
def test_other_spaces_are_refused_by_name_with_advice(space, message, role):
    with pytest.raises(ConfigError, match=message) as refusal:
        spec_from_spaces(*((space, OFFSET) if role == "Observation" else (OFFSET, space)), 1)
    assert role.lower() in str(refusal.value).lower()


@pytest.mark.parametrize(
    ("space", "shown", "error", "message"),
    [
        (OFFSET, 2, GuardError, "slot 0 is 2, outside -1 to 1"),
        (OFFSET, np.nan, GuardError, "is nan"),
        (OFFSET, 0.5, GuardError, "whole numbers"),
        (OFFSET, -0.5, GuardError, "whole numbers"),
        (OFFSET, None, RunError, "'obs' holds None"),
        (box(2), ["a", "b"], RunError, "'obs' holds 'a'"),
        (KINDS["multi-discrete"], [[-5, 0], [2, 9]], GuardError, "is 2, outside 3 to 6"),
        (KINDS["bytes"], [0.2, 0.7], GuardError, "whole numbers"),
        (spaces.Dict({"a": KINDS["tuple"]}), {"a": (0,)}, RunError, "'a/1' is in the observation space"),
    ],
)
def test_an_observation_that_cannot_be_stored_is_an_error(space, shown, error, message):
    env = Sampler(space, OFFSET)
    env.reset = lambda seed: (shown, {})
    with pytest.raises(error, match=message):
        adapt(lambda: env, 1).reset(0)


def test_observations_may_be_lists_or_tensors():
    env = Sampler(spaces.Tuple([box(2), box(1)]), OFFSET)
    env.reset = lambda seed: ([[1, 2], torch.tensor([3.0])], {})
    assert [values.tolist() for values in adapt(lambda: env, 1).reset(0).obs.values()] == [[[1, 2]], [[3]]]


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        *((name, True) for name in ("critic", "Critic", "CRITIC_OBS", "criticObs", "privileged", "PrivilegedState")),
        *((name, False) for name in ("critical_speed", "CRITICAL", "unprivileged")),
    ],
)
def test_a_privileged_name_keeps_a_group_from_the_actor_at_any_depth(name, hidden):
    space = spaces.Dict({"seen": box(1), name: spaces.Tuple([box(1)]), "arm": spaces.Dict({name: box(1)})})
    own = hotlap.Spec(slots=1, observations={"seen": hotlap.Group(), name: hotlap.Group()}, action={"classes": 2})
    for spec in (spec_from_spaces(space, OFFSET, 1), own):
        model, every = hotlap.ModelConfig().resolved(spec), tuple(spec.observations)
        assert (model.actor_groups, model.critic_groups) == (("seen",) if hidden else every, every)
        assert hotlap.ModelConfig(actor_groups=every).resolved(spec).actor_groups == every


def test_a_spec_may_say_that_a_group_is_not_privileged():
    groups = {"seen": hotlap.Group(), "critic": hotlap.Group(privileged=False)}
    spec = hotlap.Spec(slots=1, observations=groups, action={"classes": 2})
    assert hotlap.ModelConfig().resolved(spec).actor_groups == ("seen", "critic")


def test_a_run_keeps_the_groups_and_networks_that_it_was_trained_with():
    space = spaces.Dict({"tables": spaces.Box(0, 9, (4, 8, 6)), "critic": box(2)})
    make_env, model = (
        partial(Sampler, space, OFFSET),
        {"actor_groups": ["critic", "tables"], "cnn": {"groups": "tables"}},
    )
    hotlap.train(make_env, **TINY | {"model": model}, steps=32, out="run")
    resumed = hotlap.resume("run", make_env, steps=64, quiet=True)
    assert resumed._policy.actor_groups == ("critic", "tables") and len(resumed._policy.encoders) == 1
