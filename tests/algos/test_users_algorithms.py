"""Algorithms as users write them: their state resumes, the right loss trains each module, and settings take effect."""

import math
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_state, read_metrics, slow, tiny
from torch import nn
from toys import Aim

import hotlap
from hotlap import ConfigError


def train(kind, family="ppo", steps=96, algo=None, **settings):
    usual = tiny(family, **algo or {})
    return hotlap.train(Aim, **usual | {"algo": usual["algo"] | {"name": kind}} | settings, steps=steps)


def assert_resumes_exactly(kind, family="ppo", **settings):
    whole = train(kind, family, 128, **settings)
    stopped = train(kind, family, 128, callback=lambda metrics: metrics["step"] < 64, **settings)
    assert_same_state(hotlap.resume(stopped.folder, modules=kind, quiet=True), whole)
    return whole


class OwnCritic(hotlap.OffPolicy):
    """One step of SAC without entropy, on a critic that the policy doesn't have."""

    class Config(hotlap.OffPolicyConfig):
        @property
        def networks(self):
            return hotlap.Networks(head="squashed", critic="none")

    def __init__(self, policy, config, accel, seed):
        super().__init__(policy, config, accel, seed)
        self.critic = nn.Linear(policy.critic_width + policy.action_size, 1)
        self.target = hotlap.TargetNetwork(self.critic)
        self.critic_step = hotlap.Update(self.critic_loss, self.critic_optimizer(), accel)
        self.actor_step = hotlap.Update(self.actor_loss, hotlap.Adam(policy, self.config.lr), accel)

    def critic_optimizer(self):
        return hotlap.Adam(self.critic, self.config.lr)

    def explore(self):
        return {}

    def learn(self, rows):
        self.critic_step(rows, self.normal())
        self.actor_step(rows, self.normal())
        self.target.follow(self.config.tau)

    def q(self, critic, obs, action):
        return critic(torch.cat([self.policy.critic_features(obs), action], -1))[:, 0]

    def critic_loss(self, rows, normal):
        with torch.no_grad():
            action = self.policy.sample(rows.next_obs, normal)[0]
            y = rows.reward + rows.discount * self.q(self.target, rows.next_obs, action)
        return (self.q(self.critic, rows.obs, rows.action) - y).square(), {}

    def actor_loss(self, rows, normal):
        return -self.q(self.critic, rows.obs, self.policy.sample(rows.obs, normal)[0]), {}


@pytest.mark.parametrize("where", [{}, slow({"learners": 2})], ids=str)
def test_an_algorithm_with_its_own_critic_and_target_resumes(where):
    assert read_metrics(assert_resumes_exactly(OwnCritic, "sac", **where).folder)[-1]["updates"] == 24


def test_the_warm_up_explores_whatever_explore_does():
    states = [train(OwnCritic, "sac", steps, {"warmup_steps": 64}).state_dict() for steps in (32, 64)]
    assert [bool(state["head.warming_up"]) for state in states] == [True, False]


def test_an_optimiser_without_a_limit_follows_max_grad_norm():
    """Clipped far below Adam's epsilon, a gradient hardly moves the weights."""
    start, clipped, free = (
        train(OwnCritic, "sac", algo=algo).state_dict()["head.output.weight"]
        for algo in ({"lr": 0}, {"max_grad_norm": 1e-14}, {})
    )
    assert (clipped - start).abs().max() < 1e-6 and (free - start).abs().max() > 1e-3


class Adaptive(hotlap.PPO):
    """Weighs its loss by state of the kinds that users keep."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.weight, self.log_scale = torch.ones(()), torch.zeros((), requires_grad=True)
        self.mean, self.first, self.whole = 0.0, None, torch.tensor(0)
        self.recent, self.sums, self.counts, self.past = deque(maxlen=3), np.zeros(2), {"batches": 0}, []

    def observe(self, batch):
        super().observe(batch)
        reward = batch.reward.mean()
        self.mean, self.whole = 0.9 * self.mean + reward, self.whole + reward
        self.first = reward if self.first is None else self.first
        self.recent.append(reward.item())
        self.past.append(reward)
        self.sums += reward.item()
        self.counts["batches"] += 1
        total = self.mean + self.whole + self.first + sum(self.recent) + sum(self.past) + self.sums[0]
        self.weight.fill_(math.sin(total + self.counts["batches"]))

    def loss(self, rows):
        loss, metrics = super().loss(rows)
        loss = loss + self.weight * rows.entropy + (self.log_scale - 1).square()
        return loss, metrics | {"log_scale": self.log_scale.expand_as(loss)}


def test_plain_data_resumes_and_a_tensor_that_needs_a_gradient_is_trained():
    assert read_metrics(assert_resumes_exactly(Adaptive).folder)[-1]["log_scale"] > 0.01


@pytest.mark.traced
@pytest.mark.parametrize("name", ["run_progress", "coef"])
def test_a_compiled_loss_never_keeps_a_stale_attribute(name):
    class Annealed(hotlap.PPO):
        def observe(self, batch):
            super().observe(batch)
            self.coef = batch.reward.mean()

        def loss(self, rows):
            return getattr(self, name) * rows.entropy, {}

    with pytest.raises(ConfigError, match=f"`{name}` has changed"):
        train(Annealed, compile="default")
    assert "__getattribute__" not in vars(Annealed)


def test_memory_learns_from_whole_segments_under_any_on_policy_algorithm():
    class Recurrent(hotlap.OnPolicy):
        def __init__(self, policy, config, accel, seed):
            super().__init__(policy, config, accel, seed)
            self.step = hotlap.Update(self.loss, hotlap.Adam(policy, self.config.lr), accel)

        def estimate(self, outcomes):
            return {"reward": outcomes.reward}

        def update(self, progress):
            for rows in self.minibatches():
                self.step(rows)
            return {}

        def loss(self, rows):
            error = (self.policy.value(rows.obs, **rows.memory) - rows.columns["reward"]).square()
            return error, {"steps": torch.full_like(error, len(rows.memory["first"]))}

    agent = assert_resumes_exactly(Recurrent, model={"hidden": [16], "memory": "gru"})
    assert read_metrics(agent.folder)[-1]["steps"] == 8


class Replaying(hotlap.Algorithm):
    """Fits the critic to the rewards in a replay buffer of its own."""

    def __init__(self, policy, config, accel, seed):
        super().__init__(policy, config, accel, seed)
        self.buffer = hotlap.Replay(policy.spec, policy.groups, policy.head.empty_actions(1), 200, config.gamma, 1)
        self.draws, self.projection = hotlap.RandomStream(seed, "draws", accel.device), torch.randn(2)
        self.step = hotlap.Update(self.loss, hotlap.Adam(policy, self.config.lr), accel)

    def observe(self, batch):
        self.buffer.add(batch)

    def update(self, progress):
        self.step(self.buffer.sample(16, self.draws.next()))
        return {}

    def loss(self, rows):
        return (self.policy.value(rows.obs) - rows.reward - rows.obs["obs"] @ self.projection).square(), {}


class SharingBatches(Replaying):
    class Config(hotlap.AlgorithmConfig):
        @property
        def needs(self):
            return hotlap.Needs(rollout_steps=self.horizon, divides_envs=False)


@pytest.mark.parametrize(("kind", "learners"), [(Replaying, 1), slow(SharingBatches, 2)])
def test_a_replay_buffer_of_its_own_resumes(kind, learners):
    settings = TINY | {"algo": {"name": kind, "horizon": 8}, "steps": 128, "learners": learners}
    whole, stopped = (hotlap.train(Aim, **settings, callback=each) for each in (None, lambda line: line["step"] < 64))
    assert_same_state(hotlap.resume(stopped.folder, quiet=True), whole)
    assert whole.state_dict()["inputs.0.normalizer.moments.count"] == 128


class TorchOptimiser(hotlap.PPO):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.net = nn.Linear(1, 1)
        self.sgd = torch.optim.SGD(self.net.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "message"), [(Replaying, "divides_envs=False"), (TorchOptimiser, "optimiser `sgd`")])
def test_what_would_differ_between_learners_is_refused(kind, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(Aim, **TINY | {"algo": kind}, steps=1, learners=2)


class TrainedTwice(OwnCritic):
    def critic_optimizer(self):
        return hotlap.Adam(nn.Linear(1, 1), self.config.lr)


class NeverStepped(TrainedTwice):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.slower = hotlap.Adam(self.critic, 1e-4)


class InAHelper(OwnCritic):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.helper = SimpleNamespace(bonus=nn.Linear(1, 1))

    def actor_loss(self, rows, normal):
        return super().actor_loss(rows, normal)[0] + self.helper.bonus.bias, {}


class LateModule(OwnCritic):
    def actor_loss(self, rows, normal):
        return super().actor_loss(rows, normal)[0] + self.late.bias, {}

    def learn(self, rows):
        self.late = nn.Linear(1, 1)
        super().learn(rows)


class LateUpdate(OwnCritic):
    def learn(self, rows):
        self.late = hotlap.Update(self.actor_loss, self.actor_step.optimizer, self.accel)


class TakenColumn(hotlap.PPO):
    def extra_columns(self, batch):
        return {"log_prob": batch.reward}


class WrongHead(OwnCritic):
    class Config(hotlap.OffPolicyConfig):
        @property
        def networks(self):
            return hotlap.Networks(head="deterministic", critic="none")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (TrainedTwice, "two updates depend on `critic`"),
        (NeverStepped, "Nothing steps the optimiser `slower`"),
        (InAHelper, "`helper.bonus`, which would be neither trained"),
        (LateModule, "`late`, which would be neither trained"),
        (LateUpdate, "`late` would not be checkpointed"),
        (WrongHead, "needs a squashed head"),
        (TakenColumn, "column 'log_prob' of its own"),
    ],
)
def test_a_mistake_that_would_train_wrongly_is_named(kind, message):
    with pytest.raises(ConfigError, match=message):
        train(kind, "sac" if issubclass(kind, hotlap.OffPolicy) else "ppo")


def test_a_schedule_is_no_rate():
    with pytest.raises(ConfigError, match=r"self\.config\.lr"):
        hotlap.Adam(nn.Linear(1, 1), hotlap.Schedule(start=1, end=0))
