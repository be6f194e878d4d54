from functools import partial

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_state, engine, read_metrics

import hotlap
from hotlap import ConfigError, RunError
from hotlap.envs.adapt import adapt
from hotlap.run.checking import check_target


class Robots:
    """Four clocks, in buffers that every step overwrites. After three steps, robot 0 falls and the rest time out."""

    num_envs, num_actions, max_episode_length, device, step_dt = 4, 2, 3, "cpu", 0.02

    def __init__(self, final=(), time_outs=True, tensordict=False):
        self.final, self.time_outs, self.tensordict = final, time_outs, tensordict
        self.clock, self.secret = torch.zeros(4, 1), torch.zeros(4, 2, dtype=torch.float64)

    def get_observations(self):
        return self._packed({"policy": self.clock, "critic": self.secret.copy_(-self.clock)})

    def _packed(self, groups):
        return pytest.importorskip("tensordict").TensorDict(groups, batch_size=[4]) if self.tensordict else groups

    def step(self, actions):
        assert actions.shape == (4, 2) and actions.dtype == torch.float32
        self.clock += 1
        reward, done = self.clock[:, 0].clone(), self.clock[:, 0] == 3
        extras = {"log": {"Episode/height": torch.tensor([1.0, 2.0]), "level": 4, "name": "flat"}}
        if self.time_outs:
            extras["time_outs"] = done & (torch.arange(4) > 0)
        if self.final and done.any():
            extras["final_obs"] = self._packed({name: self.get_observations()[name].clone() for name in self.final})
        self.clock[done] = 0
        return self.get_observations(), reward, done.long(), extras

    def state_dict(self):
        return {"clock": self.clock}

    def load_state_dict(self, state):
        self.clock.copy_(state["clock"])


@pytest.mark.parametrize("tensordict", [False, True])
@pytest.mark.parametrize("final", [(), ("policy",), ("policy", "critic")])
def test_a_time_out_bootstraps_from_final_obs_or_else_from_before_the_step(final, tensordict):
    batch = engine(partial(Robots, final, tensordict=tensordict), horizon=6)[0].next()
    assert batch.obs["policy"][:, 1, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert batch.reward[:, 1].tolist() == [1, 2, 3, 1, 2, 3]
    assert batch.terminated.nonzero().tolist() == [[2, 0], [5, 0]]
    assert batch.final_rows.tolist() == batch.truncated.flatten().nonzero()[:, 0].tolist() == [9, 10, 11, 21, 22, 23]
    assert batch.final_obs["policy"].unique().tolist() == [3 if "policy" in final else 2]
    assert batch.final_obs["critic"].unique().tolist() == [-3 if "critic" in final else -2]


def test_without_time_outs_every_end_terminates():
    batch = engine(partial(Robots, time_outs=False), horizon=3)[0].next()
    assert batch.terminated[2].all() and not batch.truncated.any()


def test_a_fall_at_the_last_step_is_not_a_time_out():
    env = Robots()
    env.reset_terminated = torch.tensor([True, True, False, False])
    assert engine(lambda: env, horizon=3)[0].next().terminated[2].tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("groups", "actor"),
    [
        (["policy", "critic", "height_scan", "camera", "critic_camera"], ("policy", "camera")),
        (["policy", "actor"], ("actor",)),
        (["joints", "command", "privileged_state"], ("joints", "command")),
    ],
)
def test_the_actor_is_kept_from_privileged_groups(groups, actor):
    env = Robots()
    env.get_observations = lambda: {name: torch.zeros((4, 3, 8, 8) if "camera" in name else (4, 2)) for name in groups}
    model = hotlap.ModelConfig().resolved(adapt(lambda: env, 1).spec)
    assert (model.actor_groups, model.critic_groups) == (actor, tuple(groups))


@pytest.mark.parametrize("tensordict", [False, True])
def test_it_trains_evaluates_and_exports(tensordict):
    make_env = partial(Robots, tensordict=tensordict)
    agent = hotlap.train(make_env, **TINY, steps=64, out="run")
    metrics = read_metrics("run")[-1]
    assert [metrics[name] for name in ("step", "return_mean", "Episode/height", "level")] == [64, 6, 1.5, 4]
    assert hotlap.evaluate(agent, make_env, episodes=6)["return_mean"] == 6
    assert agent.act(make_env().get_observations()).shape == (4, 2)
    assert agent.value(make_env().get_observations()).shape == (4,)
    if not tensordict:
        clock, exported = torch.tensor([[0.0], [1.0], [2.0]]), torch.export.load(hotlap.export("run", "pt2")).module()
        np.testing.assert_allclose(exported(clock).detach(), agent.act({"policy": clock}), atol=1e-6)


def test_resuming_is_exact():
    hotlap.train(Robots, **TINY, steps=32, out="run")
    assert_same_state(hotlap.resume("run", steps=96, quiet=True), hotlap.train(Robots, **TINY, steps=96))


def test_the_control_rate_is_recorded_for_exports():
    assert adapt(Robots, 1).spec.deployment == {"control_hz": 50}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"get_observations": lambda env: (env.clock, {})}, ConfigError, "rsl_rl 3 or later"),
        ({"step": lambda env, _: (env.clock, None, None, None, {})}, RunError, "four values"),
        ({"step": lambda env, _: ({"policy": env.clock}, None, None, {})}, RunError, "'critic' .* left it out"),
        ({"num_envs": 8}, ConfigError, "already a batch of 8"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        hotlap.train(type("Broken", (Robots,), changes), **TINY, steps=1)


def test_check_makes_it_once_and_finds_nothing():
    assert not check_target(partial(next, iter([Robots()])), {}).findings
