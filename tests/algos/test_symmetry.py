"""Mirrors, augmentation and the mirror loss."""

import math
import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    TINY,
    TINY_ARGUMENTS,
    assert_same_state,
    engine,
    iterate,
    needed_by,
    off_policy,
    read_metrics,
    slow,
    tiny,
    weights,
)
from toys import Aim, box

import hotlap
from hotlap.accel.accelerator import Accelerator
from hotlap.algos.parts.mirror_images import MirrorImages
from hotlap.envs.mirror import Mirror, Reflection
from hotlap.envs.spaces import spec_from_spaces

NEGATED = {"observations": {"obs": {"signs": -1}}, "action": {"signs": -1}}
CARTPOLE = {"observations": {"obs": {"signs": -1}}, "action": {"order": [1, 0]}}


class OneSided(hotlap.Env):
    """Is paid for repeating its observation, which in training is never negative. The last slot is often empty."""

    def __init__(self, num_envs=4, mirror=NEGATED):
        self.spec = hotlap.Spec(
            slots=num_envs,
            observations={"obs": hotlap.Group(shape=(1,))},
            action=hotlap.ContinuousAction.between([-1], [1]),
            mirror=mirror,
        )

    def reset(self, seed):
        self.seed, self.count = seed, 0
        return self.observe(torch.zeros(self.spec.slots))

    def step(self, action):
        reward = -(action - self.obs).abs()[:, 0]
        self.count += 1
        return self.observe(reward)

    def observe(self, reward):
        slots = self.spec.slots
        self.obs = torch.rand(slots, 1, generator=torch.Generator().manual_seed(self.seed + self.count))
        valid = (torch.arange(slots) < slots - 1) | (self.count % 2 == 0)
        ended = torch.ones(slots, dtype=torch.bool)
        return hotlap.Step(obs={"obs": self.obs}, reward=reward, terminated=ended, truncated=~ended, valid=valid)

    def state_dict(self):
        return {"seed": self.seed, "count": self.count, "obs": self.obs}

    def load_state_dict(self, state):
        self.seed, self.count, self.obs = state["seed"], state["count"], state["obs"]


class Once(gym.Env):
    """Observes 1, pays 2 and ends."""

    observation_space = box(1)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 2.0, True, False, {}


def one_row(action_space, **symmetry):
    collector, ppo = engine(
        partial(Once, action_space), copies=1, horizon=1, epochs=1, minibatches=1, normalize_reward=False, clip=0.9,
        value_coef=0.5, symmetry=symmetry, model={"hidden": (), "initial_std": 1.0},
    )  # fmt: skip
    ppo.policy.value_head.weight.data.fill_(0.5)  # V(1) = 0.5, so the advantage is 1.5 and the target 2.
    return collector, ppo


# With the weight 0.25 and the bias 0.5, the means are 0.75 at 1 and 0.25 at -1. The action 1 is 0.25 above its mean,
# and its image -1 is 1.25 below, so that ratio is exp((0.25^2 - 1.25^2) / 2). The gradients are those of the actor's
# weight, bias and log std, and of the critic's weight and bias.
RATIO = math.exp(-0.75)
ORIGINAL = np.array([-1.5 * 0.25, -1.5 * 0.25, -1.5 * (0.25**2 - 1), -1.5, -1.5])
MIRRORED = np.array([-1.5 * RATIO * 1.25, 1.5 * RATIO * 1.25, -1.5 * RATIO * (1.25**2 - 1), 2.5, -2.5])
MIRROR_LOSS = np.array([-2, 2, 0, 0, 0])  # It is (0.25 + 0.75)^2, and the 0.75 is detached.


@pytest.mark.parametrize(
    ("symmetry", "gradient"),
    [
        ({"augment": True}, (ORIGINAL + MIRRORED) / 2),
        ({"loss_coef": 0.3}, ORIGINAL + 0.3 * MIRROR_LOSS),
        ({"loss_coef": {"start": 0.6, "end": 0}, "augment": True}, (ORIGINAL + MIRRORED) / 2 + 0.3 * MIRROR_LOSS),
    ],
)
def test_the_gradient_by_hand(symmetry, gradient):
    collector, ppo = one_row(box(1, bound=1), **NEGATED, **symmetry)
    ppo.policy.head.output.weight.data.fill_(0.25)
    ppo.policy.head.output.bias.data.fill_(0.5)
    batch = collector.next()
    batch.action.fill_(1)
    batch.extras["log_prob"].fill_(-(0.25**2 + math.log(2 * math.pi)) / 2)
    metrics = ppo.run_iteration(batch, 0.5)
    # The other metrics are those of the real row, so that the adaptive rate isn't misled by the image's ratio.
    expected = {"grad_norm": np.linalg.norm(gradient), "symmetry/loss": 1, "policy_loss": -1.5, "kl": 0}
    assert {name: float(metrics[name]) for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_the_mirror_loss_of_a_choice_by_hand():
    collector, ppo = one_row(spaces.Discrete(2), **CARTPOLE, loss_coef=1.0)
    ppo.policy.head.output.weight.data.zero_()
    ppo.policy.head.output.bias.data.copy_(torch.tensor([0.8, 0.2]).log())
    divergence = 0.2 * math.log(0.2 / 0.8) + 0.8 * math.log(0.8 / 0.2)
    assert iterate(collector, ppo)["symmetry/loss"] == pytest.approx(divergence, rel=1e-5)


def test_the_normaliser_counts_valid_rows_and_their_images():
    collector, ppo = engine(OneSided, symmetry={"augment": True})
    batch = collector.next()
    seen = batch.obs["obs"][:-1][batch.valid]
    ppo.run_iteration(batch, 0.0)
    moments = ppo.policy.inputs[0].normalizer.moments
    assert (len(seen), moments.count, moments.mean) == (28, 56, pytest.approx(0, abs=1e-12))
    assert moments.variance.item() == pytest.approx(seen.square().mean().item())


def images(observation, action, obs=None, **action_mirror):
    mirror = Mirror(observations={"obs": obs or {}}, action=action_mirror)
    return MirrorImages(mirror, spec_from_spaces(observation, action, 1), ["obs"], torch.device("cpu"))


@pytest.mark.parametrize(
    ("space", "reflection", "given", "image"),
    [
        (box(3), {"order": "1,0,2", "signs": [1, 1, -1]}, [1.0, 2, 3], [2, 1, -3]),
        (box(2, 2), {"signs": [1, -1]}, [[1.0, 2], [3, 4]], [[1, -2], [3, -4]]),
        (box(2, 2), {"order": [1, 0], "flip": 0}, [[1.0, 2], [3, 4]], [[4, 3], [2, 1]]),
        (spaces.Discrete(3, start=1), {"order": [1, 0, 2]}, 1, 2),
        (
            spaces.MultiDiscrete([2, 2, 5], start=[0, 0, 1]),
            {"order": [1, 0, 2], "signs": [1, 1, -1]},
            [0, 1, 2],
            [1, 0, 4],
        ),
    ],
)
def test_the_image_of_an_observation(space, reflection, given, image):
    mirrored = images(space, box(1), reflection).observations({"obs": torch.tensor([given])})
    assert mirrored["obs"].tolist() == [image]


def test_the_images_of_a_mixed_action_and_its_mask():
    # The two choices change places, and each one's first two classes do too.
    action = spaces.Dict({"a": spaces.Discrete(3), "b": box(1, bound=1), "c": spaces.Discrete(3)})
    mirror = images(box(1), action, order=[5, 4, 6, 3, 1, 0, 2], signs=[1, 1, 1, -1, 1, 1, 1])
    assert mirror.action(torch.tensor([[0, 0.5, 2], [1, -1, 1]])).tolist() == [[2, -0.5, 1], [0, 1, 0]]
    assert mirror.mask(torch.tensor([[1, 0, 0, 0, 1, 1]]).bool()).tolist() == [[1, 0, 1, 0, 1, 0]]


def test_reflections_are_joined_end_to_end():
    joined = Reflection.joined([Reflection(signs=(1, -1)), Reflection(order=np.array([1, 0]), signs=-1)])
    assert joined == Reflection(order=(0, 1, 3, 2), signs=(1, -1, -1, -1))


@pytest.mark.parametrize(
    ("observation", "action", "reflection", "of_action", "message"),
    [
        (box(3), box(1), {"order": [1, 0]}, {}, "'obs' has an order of 2 entries, and needs 3"),
        (box(3), box(1), {"signs": [1, -1]}, {}, "'obs' has 2 signs, and needs 3"),
        (box(3), box(1), {"order": [1, 2, 3]}, {}, "each number from 0 to 2 once"),
        (box(3), box(1), {"order": [1, 2, 0]}, {}, "element 0 comes from 1, and 1 from 2"),
        (box(2), box(1), {"order": [1, 0], "signs": [1, -1]}, {}, "their signs differ"),
        (box(2), box(1), {"flip": 1}, {}, "flips axis 1"),
        (box(2), box(1), {}, {}, "changes no observation and no action"),
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), box(1), {"signs": -1}, {}, "uint8 can't be negative"),
        (spaces.MultiDiscrete([2, 3]), box(1), {"order": [1, 0]}, {}, "different classes"),
        (box(1), spaces.Discrete(2), {}, {"signs": -1}, "give an order and no signs"),
        (box(1), spaces.MultiDiscrete([2, 2]), {}, {"order": [2, 1, 0, 3]}, "from one choice"),
        (box(1), spaces.Box(0, np.inf, (1,)), {}, {"signs": -1}, "but its bounds are 0 and"),
    ],
)
def test_a_mirror_that_does_not_fit_is_refused(observation, action, reflection, of_action, message):
    with pytest.raises(hotlap.ConfigError, match=re.escape(message)):
        images(observation, action, reflection, **of_action)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo.symmetry.augment=true", "declares none for: algo.symmetry.observations.obs, algo.symmetry.action."),
        ("algo.symmetry.augment=true algo.symmetry.observations.ob.signs=-1", "Did you mean 'obs'"),
        ("algo.symmetry.augment=true model.memory=gru", "a recurrent state has no mirror image"),
        ("algo.symmetry.action.order=1,0", "algo.symmetry.action.order has no effect"),
        ("algo.symmetry.observations.obs.signs=-1", "algo.symmetry.observations has no effect"),
        ("algo.symmetry.action.signs=0", "a sign is 1 or -1"),
        ("algo.symmetry.loss_coef.start=-1 algo.symmetry.loss_coef.end=0", "'algo.symmetry.loss_coef.start'"),
        ("algo=pqn algo.symmetry.augment=true", "algo.symmetry needs algo=ppo, bc, or an algorithm that learns from"),
        ("algo.symmetry=true", "expected a group of settings"),
    ],
)
def test_bad_settings_are_refused_before_a_folder_is_made(command, tmp_path, arguments, message):
    result = command("train", "gym:CartPole-v1", *TINY_ARGUMENTS, *arguments.split(), "out=run")
    assert result.returncode and message in result.stderr and not (tmp_path / "run").exists()


def test_a_mirror_is_typed_on_the_command_line(command):
    mirror = ["algo.symmetry.observations.obs.signs=-1", "algo.symmetry.action.order=1,0"]
    arguments = [*TINY_ARGUMENTS, *mirror, "algo.symmetry.loss_coef=1", "steps=32", "out=run"]
    assert command("train", "gym:CartPole-v1", *arguments).returncode == 0
    assert command("resume", "run", "steps=64").returncode == 0
    assert [line["symmetry/loss"] > 0 for line in read_metrics("run")] == [True, True]


@pytest.mark.parametrize("symmetry", [slow({"augment": True}), slow({"loss_coef": 1.0})])
def test_it_learns_the_side_that_it_never_sees(symmetry):
    def errors(**symmetry):
        algo = {"horizon": 16, "lr": 0.01, "symmetry": symmetry}
        agent = hotlap.train(partial(OneSided, 32), algo=algo, model={"hidden": [16]}, steps=8000, quiet=True)
        points = np.array([[0.7], [-0.7]], np.float32)
        return np.abs(agent.act(points) - points).ravel()

    assert errors(**symmetry).max() < 0.1 and errors()[1] > 0.2


@pytest.mark.parametrize("name", ["ppo", slow("sac")])
def test_resuming_is_exact(name):
    settings = tiny(name, symmetry={"augment": True} | ({"loss_coef": 0.5} if name == "ppo" else {}))
    whole = hotlap.train(OneSided, **settings, steps=112)
    hotlap.train(OneSided, **settings, steps=56, out="run")
    assert_same_state(whole, hotlap.resume("run", OneSided, steps=112, quiet=True))
    assert hotlap.load("run")._policy.spec.mirror == Mirror(**NEGATED)


def test_imitation_mirrors_the_labels():
    algo = {
        "name": "bc",
        "teacher": lambda obs: np.abs(obs["obs"]),
        "lr": 0.01,
        "horizon": 16,
        "symmetry": {"augment": True},
    }
    agent = hotlap.train(partial(OneSided, 16), **TINY | {"algo": algo, "num_envs": 16}, steps=1500)
    assert agent.act(np.array([[0.6], [-0.6]], np.float32)).ravel() == pytest.approx([0.6, -0.6], abs=0.05)


@pytest.mark.parametrize("target", [slow("continuous"), slow("discrete")])
def test_generated_kernels_give_the_eager_weights(target):
    make_env, mirror = (OneSided, {}) if target == "continuous" else (partial(gym.make, "CartPole-v1"), CARTPOLE)
    results = []
    for mode in ("off", "kernels"):
        symmetry = {"augment": True, "loss_coef": {"start": 1, "end": 0}, **mirror}
        collector, ppo = engine(make_env, accel=Accelerator(compile_mode=mode), symmetry=symmetry)
        for progress in (0, 0.4, 0.8):
            iterate(collector, ppo, progress)
        results.append(weights(ppo.policy))
    # A row and its image cancel in some gradients, and Adam magnifies the rounding that is left.
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


class Lanes(gym.Env):
    """Sees 1 and then 2, with the first two of three actions legal at first, and then only the first."""

    observation_space, action_space = box(1), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {"action_mask": np.array([1, 1, 0])}

    def step(self, action):
        return np.full(1, 2, np.float32), 1.0 + action, False, True, {"action_mask": np.array([1, 0, 0])}


LANES = {"augment": True, "observations": {"obs": {"signs": -1}}, "action": {"order": [2, 1, 0]}}


def test_replay_gives_whole_transitions_or_their_whole_images():
    collector, dqn = off_policy(Lanes, "dqn", symmetry=LANES, n_step=1, normalize_reward=False)
    seen = []

    def learn(rows):
        columns = (rows.obs["obs"], rows.mask, rows.action, rows.reward, rows.next_obs["obs"], rows.next_mask)
        seen.extend(map(tuple, torch.column_stack(columns).tolist()))

    dqn.learn = learn
    dqn.run_iteration(collector.next(), 0.0)
    originals = {(1, 1, 1, 0, 0, 1, 2, 1, 0, 0), (1, 1, 1, 0, 1, 2, 2, 1, 0, 0)}
    mirrored = {(-1, 0, 1, 1, 2, 1, -2, 0, 0, 1), (-1, 0, 1, 1, 1, 2, -2, 0, 0, 1)}
    assert set(seen) == originals | mirrored
    assert np.mean([row in mirrored for row in seen]) == pytest.approx(0.5, abs=0.12)
    assert dqn.policy.inputs[0].normalizer.center == 0


def test_ppo_mirrors_masks_with_the_actions():
    collector, ppo = engine(Lanes, symmetry=LANES, epochs=1, minibatches=1)
    ppo.policy.head.output.weight.data.zero_()
    seen, loss = [], ppo.loss
    ppo.loss = lambda rows: seen.append(rows) or loss(rows)
    assert iterate(collector, ppo)["symmetry/loss"] == 0
    assert seen[1].action_mask[0].tolist() == [False, True, True] and seen[1].ratio.allclose(torch.ones(32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_replay_teaches_the_side_that_it_never_sees(name):
    algo = {"name": name, "warmup_steps": 200, "batch_size": 64, "lr": 0.005, "symmetry": {"augment": True}}
    agent = hotlap.train(OneSided, algo=algo, model={"hidden": [32]}, steps=2000, quiet=True)
    assert agent.act(np.array([[0.6], [-0.6]], np.float32)).ravel() == pytest.approx([0.6, -0.6], abs=0.15)


def test_a_users_setting_of_the_same_name_stays_theirs():
    class Own(hotlap.PPO):
        class Config(hotlap.PPOConfig):
            symmetry: float = 0.0
            rnd: bool = False

        def loss(self, rows):
            return super().loss(rows)[0], {"own": torch.full_like(rows.value, self.config.symmetry + self.config.rnd)}

    hotlap.train(
        OneSided, **tiny("ppo") | {"algo": TINY["algo"] | {"name": Own, "symmetry": 2, "rnd": True}}, steps=8, out="run"
    )
    assert read_metrics("run")[0]["own"] == 3


def test_offloading_changes_nothing():
    results = []
    for offload in (False, True):
        collector, ppo = engine(OneSided, accel=Accelerator(offload=offload), symmetry={"augment": True})
        for _ in range(2):
            iterate(collector, ppo)
        results.append(ppo.policy.state_dict())
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_recorded_data_is_counted_with_its_images():
    symmetry = {"augment": True, **NEGATED}
    agent = hotlap.train(Aim, **tiny("iql", symmetry=symmetry, warmup_steps=1000), **needed_by("iql"), steps=64)
    assert agent.state_dict()["inputs.0.normalizer.center"].abs().max() < 1e-6
