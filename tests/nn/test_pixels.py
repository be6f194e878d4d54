import numpy as np
import pytest
import torch
from helpers import engine, iterate
from torch.testing import assert_close

import hotlap
from hotlap.config import atari
from hotlap.nn.encoders.cnn import ChannelNorm
from hotlap.nn.inputs import ImageInput


class Drift(hotlap.Env):
    """A bar moves one way or the other, and naming the way earns 1. No single frame shows the answer."""

    def __init__(self, side=12):
        group = hotlap.Group(shape=(4, side, side), dtype="uint8", image=True, stacked=True)
        self.spec = hotlap.Spec(slots=8, observations={"obs": group}, action=hotlap.DiscreteAction(classes=2))
        self.side = side

    def reset(self, seed):
        self.rng = np.random.default_rng(seed)
        self.places = self.rng.integers(6, size=(8, 1)) + np.arange(4)
        return hotlap.Step.first(self._observe())

    def step(self, action):
        reward = (action.numpy() == (self.places[:, 3] > self.places[:, 2])).astype(np.float32)
        self.places = np.c_[self.places[:, 1:], self.places[:, 3] + self.rng.choice([-1, 1], 8)]
        always = torch.ones(8, dtype=torch.bool)
        flags = {"terminated": always, "truncated": ~always, "valid": always}
        return hotlap.Step(obs=self._observe(), reward=torch.from_numpy(reward), **flags)

    def _observe(self):
        lit = np.arange(self.side) * 6 // self.side == self.places[..., None, None] % 6
        return {"obs": torch.from_numpy(np.where(lit, 236, 87).astype(np.uint8).repeat(self.side, 2))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "steps"),
    [
        (atari.PPO | {"horizon": 32}, 4096),
        (atari.PQN | {"name": "pqn", "horizon": 32}, 6144),
        (atari.DQN | {"name": "dqn", "lr": 1e-3, "warmup_steps": 200, "epsilon_steps": 1000}, 1536),
    ],
    ids=["ppo", "pqn", "dqn"],
)
def test_the_atari_settings_learn_to_see_motion(algo, steps):
    model = atari.MODEL | {"cnn": {"layer_norm": algo["name"] == "pqn"}}
    agent = hotlap.train(Drift, algo=algo, model=model, steps=steps, quiet=True)
    assert hotlap.evaluate(agent, Drift, episodes=200)["return_mean"] > 0.95


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("channels", [3, 4])
def test_moving_the_channels_as_bytes_changes_no_value(normalize, channels):
    group = hotlap.Group(shape=(channels, 6, 5), dtype="uint8")
    images = torch.randint(256, (9, *group.shape), generator=torch.Generator().manual_seed(0)).byte()
    plain, moved = (ImageInput(group, normalize, True, for_cnn) for for_cnn in (False, True))
    for each in (plain, moved) if normalize else ():
        each.observe(images, torch.ones(9, dtype=torch.bool))
        each.normalizer.refresh()
    assert torch.equal(moved(images), plain(images))
    assert moved(images).is_contiguous(memory_format=torch.channels_last)


def test_layer_norm_is_over_each_pixels_channels():
    maps = torch.tensor([[1.0, 30.0], [3.0, 10.0]]).view(1, 2, 1, 2)
    assert_close(ChannelNorm(2)(maps).flatten(), torch.tensor([-1.0, 1.0, 1.0, -1.0]))


def test_weights_that_are_cast_once_a_rollout_are_the_latest():
    collector, ppo = engine(Drift, accel=hotlap.Accelerator(precision="bf16"), lr=0.01)
    iterate(collector, ppo)
    batch = collector.next()
    with torch.no_grad(), ppo.accel.autocast():
        assert torch.equal(batch.extras["value"][0], ppo.policy.value({"obs": batch.obs["obs"][0]}))
