import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import engine, iterate, weights
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toys import box

import hotlap
from hotlap import ModelConfig
from hotlap.accel.accelerator import Accelerator
from hotlap.envs.spaces import spec_from_spaces
from hotlap.nn.config import CNNConfig
from hotlap.nn.encoders.cnn import CNN
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def policy_for(observations, **model):
    return build_policy(spec_from_spaces(observations, spaces.Discrete(2), 1), ModelConfig(**model), Networks(), 0)


class Spot(gym.Env):
    """Pays for naming the column of a bright pixel."""

    observation_space, action_space = pixels(10, 5), spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image, self.column = np.zeros((10, 5), np.uint8), self.np_random.integers(5)
        self.image[self.np_random.integers(10), self.column] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.column), True, False, {}


def test_a_policy_learns_from_pixels_alone():
    agent = hotlap.train(Spot, algo={"horizon": 16}, steps=4000, quiet=True)
    assert hotlap.evaluate(agent, episodes=100)["return_mean"] > 0.95


def test_images_stay_bytes_in_the_rollout():
    images = engine(Spot)[0].next().obs["obs"]
    assert images.dtype == torch.uint8 and images.untyped_storage().nbytes() == (8 + 1) * 4 * 10 * 5


@given(st.integers(5, 130), st.integers(5, 130))
def test_the_default_layers_see_every_pixel_of_any_size(height, width):
    cnn, images = CNN((1, height, width), True, CNNConfig(activation="elu")), torch.zeros(1, 1, height, width)
    cnn(images.requires_grad_()).sum().backward()
    assert (images.grad != 0).all()
    assert sum(parameter.numel() for parameter in cnn.parameters()) < 5e6


def test_an_atari_frame_gets_the_nature_network():
    (cnn,) = policy_for(pixels(4, 84, 84)).encoders
    sizes = [32 * 4 * 8 * 8 + 32, 64 * 32 * 4 * 4 + 64, 64 * 64 * 3 * 3 + 64, 64 * 7 * 7 * 512 + 512]
    assert sum(parameter.numel() for parameter in cnn.parameters()) == sum(sizes)


@pytest.mark.parametrize("shape", [(3, 12, 9), (2, 3, 12, 9)])
def test_channels_first_and_last_are_the_same_picture(shape):
    images = torch.randint(0, 256, (40, *shape), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    images[..., 0, :, :] //= 4
    values = []
    for batch in (images, images.movedim(-3, -1)):
        policy = policy_for(pixels(*batch.shape[1:]))
        policy.observe({"obs": batch}, torch.ones(40, dtype=torch.bool))
        policy.refresh_normalizers()
        assert_close(policy.inputs[0].normalizer.center, torch.tensor([31.5, 127.5, 127.5]), rtol=0.06, atol=0)
        values.append(policy.value({"obs": batch}))
    assert_close(*values)


@pytest.mark.parametrize(("share", "encoders"), [(True, 2), (False, 4)])
def test_each_camera_has_an_encoder_that_actor_and_critic_may_share(share, encoders):
    space = spaces.Dict({"front": pixels(12, 12, 3), "depth": pixels(1, 20, 20), "joints": box(4)})
    policy = policy_for(space, share_encoders=share, cnn={"layers": [[8, 3, 2]], "features": 10})
    assert [encoder.convolutions[0].out_channels for encoder in policy.encoders] == [8] * encoders
    assert policy.actor[0].in_features == 10 + 10 + 4
    policy.value({name: torch.from_numpy(part.sample())[None] for name, part in space.items()}).sum().backward()
    assert (policy.encoders[0].dense[0].weight.grad is not None) == share


@pytest.mark.parametrize("model", [{}, {"memory": "gru"}])
def test_a_minibatch_in_pieces_takes_the_same_step(model):
    small = Accelerator()
    small.max_inputs = 5 * 50
    whole, pieces = (engine(Spot, accel=accel, model=model) for accel in (None, small))
    assert iterate(*pieces) == pytest.approx(iterate(*whole), rel=1e-3, abs=1e-6)
    assert next(pieces[1].minibatches()).pieces()[0] > 1
    assert_close(weights(pieces[1].policy), weights(whole[1].policy), rtol=1e-3, atol=1e-5)
