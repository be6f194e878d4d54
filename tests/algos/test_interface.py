"""The public interface: what an algorithm adds is looked after, and the four that prove it run everywhere."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_state, read_metrics, slow, tiny
from test_export import run_file
from torch import nn
from torch.testing import assert_close
from toys import Aim, Echo

import hotlap
from hotlap import ConfigError
from hotlap.accel.accelerator import Accelerator
from hotlap.store.folder import RunFolder

EXAMPLES = Path(__file__).parents[2] / "examples"


class Side(Aim):
    """Is paid for naming the side that the point is on."""

    action_space = Echo.action_space

    def step(self, action):
        reward, self.age = float(action == np.sign(self.point[0])), self.age + 1
        return self._observe(), reward, False, self.age == 5, {}


def case(name):
    """Returns the environment and the settings."""
    if name in ("td3", "pqn"):
        return Aim if name == "td3" else Side, tiny(name) | {"steps": 192}
    file, family = {"HuberSAC": ("own_critic_loss", "sac"), "PredictingPPO": ("auxiliary_network", "ppo")}[name]
    settings = tiny(family) | {"steps": 192}
    return Aim, settings | {"algo": settings["algo"] | {"name": runpy.run_path(str(EXAMPLES / f"{file}.py"))[name]}}


def saved_parts(run):
    parts = RunFolder.open(run).checkpoints.load().training["algorithm"]["parts"]
    return {name: part for name, part in parts.items() if name not in ("replay", "_rewards")}


each_of_the_four = pytest.mark.parametrize("name", ["td3", "pqn", "HuberSAC", "PredictingPPO"])


@each_of_the_four
@pytest.mark.parametrize(
    "where", [{}, slow({"workers": 2}), slow({"learners": 2}), slow({"compile": "default"})], ids=str
)
def test_it_resumes_exactly(name, where, request):
    make_env, settings = case(name)
    whole = hotlap.train(make_env, **settings, **where)
    stopped = hotlap.train(make_env, **settings, **where, callback=lambda metrics: metrics["step"] < 96)
    own = None if name in ("td3", "pqn") else settings["algo"]["name"]
    assert_same_state(hotlap.resume(stopped.folder, modules=own, quiet=True), whole)
    assert_close(saved_parts(stopped.folder), saved_parts(whole.folder), rtol=0, atol=0)
    last = read_metrics(whole.folder)[-1]
    assert last["updates"] > 0 and last["skipped_updates"] == 0
    assert (last["compile_seconds"] > 0) == ("compile" in where or request.config.getoption("--kernels"))


@each_of_the_four
@pytest.mark.traced
def test_compiled_it_learns_as_it_does_eagerly(name):
    make_env, settings = case(name)
    compiled, eager = (hotlap.train(make_env, **settings | {"steps": 64}, compile=mode) for mode in ("default", "off"))
    assert read_metrics(compiled.folder)[-1]["compile_seconds"] > 0
    assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["td3", slow("pqn"), slow("HuberSAC"), slow("PredictingPPO")])
def test_it_exports_without_its_class(name):
    make_env, settings = case(name)
    agent, obs = hotlap.train(make_env, **settings), np.random.default_rng(0).uniform(-1, 1, (8, 2)).astype(np.float32)
    np.testing.assert_allclose(run_file(hotlap.export(agent.folder), obs=obs), agent.act(obs), atol=1e-4)


class Regression(hotlap.Algorithm):
    """Fits a line to each step's reward, by one step for each batch, and keeps one of everything."""

    class Config(hotlap.AlgorithmConfig):
        horizon: int = 8

        @property
        def networks(self):
            return hotlap.Networks(critic="none")

    def __init__(self, policy, config, accel, seed):
        super().__init__(policy, config, accel, seed)
        self.line = nn.Linear(2, 1)
        self.step = hotlap.Update(self.loss, hotlap.Adam(self.line, self.config.lr), accel)
        self.others = {"used": [nn.Parameter(torch.zeros(()))], "unused": nn.Linear(2, 2)}
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)
        self.noise = hotlap.RandomStream(seed, "noise", accel.device)
        self.batches, self.history = 0, torch.zeros(0)

    def observe(self, batch):
        self.rows = {
            "obs": batch.obs["obs"][:-1].flatten(0, 1),
            "y": batch.reward.flatten(),
            "valid": batch.valid.flatten(),
        }
        self.batches, self.history = self.batches + 1, torch.cat([self.history, batch.reward.mean()[None]])

    def update(self, progress):
        self.step(self.rows, torch.randn(len(self.rows["y"]), generator=self.noise.next()))
        return {"batches": self.batches}

    def loss(self, rows, noise):
        error = self.line(rows["obs"])[:, 0] + self.others["used"][0] * self.frozen + 0.1 * noise - rows["y"]
        return error.square(), {"error": error, "lr": noise}


PLAIN = TINY | {"algo": Regression, "steps": 128}


def test_all_that_an_algorithm_adds_is_trained_if_used_and_checkpointed():
    start = saved_parts(hotlap.train(Aim, **PLAIN | {"steps": 32}).folder)
    whole, stopped = hotlap.train(Aim, **PLAIN), hotlap.train(Aim, **PLAIN, callback=lambda _: False)
    hotlap.resume(stopped.folder, quiet=True)
    assert_close(parts := saved_parts(whole.folder), saved_parts(stopped.folder), rtol=0, atol=0)
    assert [line["batches"] for line in read_metrics(stopped.folder)] == [1, 2, 3, 4] and len(parts["history"]) == 4
    assert start["others.used.0"].abs().item() == pytest.approx(1e-3)  # Adam's first step is as long as its rate
    assert parts["others.used.0"] != start["others.used.0"] and parts["frozen"] == 1
    assert torch.equal(parts["others.unused"]["weight"], start["others.unused"]["weight"])
    assert {"error", "loss/lr", "grad_norm", "updates"} <= read_metrics(whole.folder)[-1].keys()
    with pytest.raises(ConfigError, match="no critic"):
        whole.value(np.zeros((1, 2)))


@pytest.mark.slow
def test_added_modules_start_and_stay_alike_on_all_learners():
    class Checked(Regression):
        def update(self, progress):
            mine = [each.tolist() for each in (self.line.weight, self.others["used"][0], self.others["unused"].weight)]
            assert self.accel.group.all_gather(mine) == [mine, mine]
            return super().update(progress)

    assert read_metrics(hotlap.train(Aim, **PLAIN | {"algo": Checked}, learners=2).folder)[-1]["updates"] == 4


class Idle:
    def __init__(self, policy, config, accel, seed):
        self.policy = policy

    def observe(self, batch): ...

    def update(self, progress):
        return {}

    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...


@pytest.mark.parametrize("kind", [Idle, Regression])
def test_the_normalisers_are_kept_up(kind):
    state = hotlap.train(lambda: Aim(center=100), **PLAIN | {"algo": kind}).state_dict()
    assert state["inputs.0.normalizer.center"].tolist() == pytest.approx([100, 100], abs=0.5)


def test_a_plain_class_that_wraps_ppo_learns_as_ppo_does():
    class Wrapper(Idle):
        def __init__(self, *arguments):
            self.ppo = hotlap.PPO(*arguments)
            self.policy, self.observe, self.update = self.ppo.policy, self.ppo.observe, self.ppo.update

    runs = (hotlap.train(Aim, **TINY | {"algo": {"horizon": 8, **own}}, steps=96) for own in ({"name": Wrapper}, {}))
    assert_same_state(*runs)


def test_a_step_by_hand_leaves_out_invalid_rows_and_skips_what_is_not_finite():
    weight = nn.Parameter(torch.tensor([1.0]))
    adam = hotlap.Adam({"weight": weight}, lr=0.1, betas=(0.5, 0.999))
    step = hotlap.Update(lambda rows: (weight * rows["x"], {"x": rows["x"]}), adam, Accelerator())
    for x, valid in (([2.0, 4, 1000], [1, 1, 0]), ([1.0, 1, 1], [0, 0, 0]), ([torch.inf, 1, 1], [1, 1, 1])):
        step({"x": torch.tensor(x), "valid": torch.tensor(valid).bool()})
    metrics, skipped = step.drain()
    assert {name: each.item() for name, each in metrics.items()} == {"x": 3, "grad_norm": 3}
    assert (step.taken, skipped, step.skipped_in_a_row) == (1, 1, 1)
    assert weight.item() == pytest.approx(0.9) and adam.state_dict()["mean"]["weight"] == 1.5


def test_an_optimisers_state_follows_names_and_not_positions():
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    saved = hotlap.Adam({"a": first, "b": second}, lr=0.1)
    saved.apply(torch.tensor([10.0, 20]), torch.tensor(True))
    (reordered := hotlap.Adam({"b": second, "a": first}, lr=0.1)).load_state_dict(saved.state_dict())
    assert {name: each.item() for name, each in reordered.state_dict()["mean"].items()} == pytest.approx(
        {"a": 1, "b": 2}
    )
    with pytest.raises(ConfigError, match="differ in the parameter 'b'"):
        hotlap.Adam({"a": first}, lr=0.1).load_state_dict(saved.state_dict())


class OnThePolicy(hotlap.PPO):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.policy.extra = nn.Linear(1, 1)


class TwoOptimisers(hotlap.PPO):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.second = hotlap.Adam(self.policy.head, 0.1)


class NoSuper(Regression):
    def __init__(self, policy, config, accel, seed):
        self.policy = policy


class NoLearn(hotlap.OffPolicy): ...


class WrongConfig(hotlap.SAC):
    Config = hotlap.PPOConfig


class Averaged(Regression):
    def loss(self, rows, noise):
        return super().loss(rows, noise)[0].mean(), {}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (OnThePolicy, "added 'extra.bias' to the policy"),
        (TwoOptimisers, "lost its parameters"),
        (NoSuper, r"must call super\(\).__init__"),
        (NoLearn, "lacks the methods.*learn"),
        (WrongConfig, "subclass of hotlap.SACConfig"),
        (Averaged, "one value per row"),
    ],
)
def test_a_mistake_is_named(kind, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(Aim, algo=kind, steps=1, quiet=True)


@pytest.mark.parametrize("head", ["stochastic", "squashed", "deterministic"])
@pytest.mark.parametrize("critic", ["value", "twin", "none"])
def test_any_head_goes_with_any_critic(head, critic):
    networks = hotlap.Networks(head=head, critic=critic)

    class Still(hotlap.OnPolicy):
        Config = type("Config", (hotlap.OnPolicyConfig,), {"networks": property(lambda _: networks)})

        def estimate(self, outcomes):
            return {"size": outcomes.value.abs().amax()}

        def update(self, progress):
            return self.update_metrics()

    agent = hotlap.train(Aim, **tiny("ppo") | {"algo": Still}, steps=1)
    assert agent.act(np.zeros((3, 2))).shape == (3, 2)
    assert (read_metrics(agent.folder)[0]["size"] > 0) == (critic != "none")
