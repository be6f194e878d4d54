import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_state, engine, iterate, tiny
from test_export import every_format, run_file
from torch.testing import assert_close
from toys import box

import hotlap
from hotlap import ConfigError, GuardError, ModelConfig
from hotlap.accel.accelerator import Accelerator
from hotlap.nn.config import SetsConfig
from hotlap.nn.encoders.sets import SetEncoder
from hotlap.nn.policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

SETS = {"groups": ["own", "things"], "types": {"things": 2}, "hidden": [16], "features": 16}


class Prize(gym.Env):
    """Up to five things, as (place, type). It pays for naming the side of the one of type 1, or 0 if there is none."""

    observation_space, action_space = spaces.Dict(own=box(2), things=box(5, 2)), spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        things, count = np.zeros((5, 2), np.float32), self.np_random.integers(6)
        things[:count, 0] = 100 + self.np_random.choice([-1, 1], count) * self.np_random.uniform(0.5, 1, count)
        things[0, 1] = count > 0
        self.side = np.sign(things[0, 0] - 100) if count else 0
        self.obs = {"own": np.zeros(2, np.float32), "things": self.np_random.permutation(things)}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.side), True, False, {}

    def state_dict(self):
        return {"rng": self.np_random.bit_generator.state, "side": float(self.side)}

    def load_state_dict(self, state):
        self.np_random.bit_generator.state, self.side = state["rng"], state["side"]


def batch(*sets):
    things = np.array([np.pad(np.reshape(each, (-1, 2)), ((0, 5 - len(each)), (0, 0))) for each in sets], np.float32)
    return {"own": np.zeros((len(sets), 2), np.float32), "things": things}


EXAMPLES = batch([], [[100.8, 0], [99.3, 1]], [[0, 0], [100.7, 1], [99.2, 0], [99.4, 0]])


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    algo, out = {"horizon": 16, "lr": 3e-3, "optimizer": "muon"}, tmp_path_factory.mktemp("sets") / "run"
    return hotlap.train(Prize, model={"sets": SETS}, algo=algo, steps=8000, quiet=True, out=out)


def test_pooling_by_hand():
    encoder = SetEncoder(2, SetsConfig(hidden=(), features=2), "leaky_relu")
    encoder.load_state_dict({"layers.0.weight": torch.tensor([[1.0, 0], [0, -1]]), "layers.0.bias": torch.ones(2)})
    elements = torch.tensor([[2.0, 301], [5, 401], [9, 0]]).repeat(2, 1, 1).requires_grad_()
    pooled = encoder(elements, torch.tensor([[True, True, False], [False] * 3]))
    assert pooled.tolist() == [[6, -3], [0, 0]]
    pooled.sum().backward()
    assert_close(elements.grad, torch.tensor([[[0, -0.01], [1, 0], [0, 0]], [[0, 0]] * 3]))


def test_it_learns_from_a_users_set(agent):
    assert agent.act(EXAMPLES).tolist() == [0, -1, 1]
    assert hotlap.evaluate(agent)["return_mean"] > 0.97


def test_order_and_padding_change_nothing(agent):
    policy, obs = agent._policy, {name: torch.from_numpy(values) for name, values in EXAMPLES.items()}
    longer = torch.cat([obs["things"], torch.zeros(3, 4, 2)], 1)[:, [5, 3, 8, 0, 2, 6, 7, 1, 4]]
    assert_close(policy.forward_with_value(obs | {"things": longer}), policy.forward_with_value(obs))
    normalizer = policy.input_of["things"].normalizer
    assert normalizer.center.item() == pytest.approx(100, abs=0.05) and 1 / normalizer.gain.item() < 1


@every_format
def test_it_exports(agent, format):
    assert np.asarray(run_file(hotlap.export(agent.folder, format), **EXAMPLES)).tolist() == [0, -1, 1]


@pytest.mark.parametrize("kind", [2, -1, 0.5])
def test_an_unknown_type_is_caught(agent, kind):
    with pytest.raises(GuardError, match="'things' is outside its classes in row 1"):
        agent.act(batch([], [[100, kind]]))


@pytest.mark.traced
def test_compiled_sets_match_eager_ones():
    accel, model = Accelerator(compile_mode="default"), {"sets": SETS, "activation": "gelu", "normalize_obs": False}
    fast, slow = engine(Prize, accel=accel, model=model), engine(Prize, model=model)
    for _ in range(2):
        assert iterate(*fast) == pytest.approx(iterate(*slow), rel=5e-3, abs=1e-4)
    assert accel.compile.mode == "default"


def test_dropout_thins_what_both_acting_and_learning_see():
    counts = []
    for dropout in ({}, {"things": 0.5}):
        model = {"sets": SETS | {"dropout": dropout}}
        collector, ppo = engine(Prize, copies=16, horizon=32, epochs=1, minibatches=1, model=model)
        counts.append(collector.next().obs["things"].any(-1).sum().item())
        assert iterate(collector, ppo)["kl"] < 1e-7
    assert counts[1] / counts[0] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_run_with_dropout_resumes_exactly(name):
    settings = tiny(name) | {"model": {"sets": SETS | {"dropout": {"things": 0.3}}}}
    half = hotlap.train(Prize, **settings, steps=64)
    assert_same_state(hotlap.resume(half.folder, steps=128, quiet=True), hotlap.train(Prize, **settings, steps=128))


def test_split_networks_may_have_encoders_of_their_own():
    spec = engine(Prize)[1].policy.spec
    assert [len(Policy(spec, ModelConfig(sets=SETS, share_encoders=share)).encoders) for share in (True, False)] == [
        2,
        4,
    ]


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"groups": "thing"}, "Did you mean 'things'"),
        ({"groups": "own", "dropout": {"own": 0.1}}, "'own' is not a set"),
    ],
)
def test_mistakes_are_named(sets, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(Prize, model={"sets": sets})
