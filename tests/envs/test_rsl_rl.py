from functools import partial

import numpy as np
import pytest
import torch
from helpers import TINY, as_on_an_accelerator, assert_same_state, engine, read_metrics

import hotlap
from hotlap import ConfigError, RunError
from hotlap.analysis.checking import check_target
from hotlap.collect.base import position_only
from hotlap.deploy.deployed import Deployed
from hotlap.envs.adapters.adapt import adapt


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


@pytest.mark.parametrize("final", [(), ("policy",)])
def test_on_a_gpu_only_the_rows_that_time_out_keep_final_observations(final):
    with as_on_an_accelerator():
        collector, stored = engine(partial(Robots, final), horizon=6)[0], []
        collector._on_step = lambda: stored.append(collector._rollout._finals[-1][1]["critic"].data_ptr())
        batch = collector.next()
    assert stored == [row.data_ptr() for row in batch.obs["critic"][:-1]]  # A stand-in takes no memory of its own.
    assert batch.final_rows.tolist() == [9, 10, 11, 21, 22, 23]
    assert batch.final_obs["policy"].unique().tolist() == [3 if final else 2]
    assert batch.final_obs["critic"].unique().tolist() == [-2]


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
        (["joints", "command", "privileged_state", "Critic"], ("joints", "command")),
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


class Task:
    """The environment inside Isaac Lab's and mjlab's wrappers, with their counters and no state_dict. A step pays 1."""

    def __init__(self):
        self.common_step_counter = self._sim_step_counter = 0
        self.episode_length_buf, self.applied = torch.zeros(64, dtype=torch.int64), []


class Wrapped:
    num_envs, num_actions, max_episode_length = 64, 2, 10

    def __init__(self, clip_actions=None):
        self.unwrapped, self.clip_actions = Task(), clip_actions

    @property
    def episode_length_buf(self):
        return self.unwrapped.episode_length_buf

    def get_observations(self):
        return {"policy": torch.ones(64, 1)}

    def step(self, actions):
        task = self.unwrapped
        task.applied.append(actions.clone())
        task.common_step_counter, task._sim_step_counter = task.common_step_counter + 1, task._sim_step_counter + 4
        task.episode_length_buf = (task.episode_length_buf + 1) % 10
        return self.get_observations(), torch.ones(64), (done := task.episode_length_buf == 0), {"time_outs": done}


WRAPPED = TINY | {"num_envs": 64}


@pytest.mark.parametrize(("clip", "limits"), [(0.25, [0.25, 0.25]), (torch.tensor([0.5, 100]), [0.5, 100])])
def test_the_wrappers_clip_reaches_the_agent_and_exports_without_scaling_actions(clip, limits):
    env = Wrapped(clip)
    batch = engine(lambda: env)[0].next()
    assert torch.equal(
        torch.stack(env.unwrapped.applied), batch.action.clamp(-torch.tensor(limits), torch.tensor(limits))
    )
    agent = hotlap.train(partial(Wrapped, clip), **WRAPPED, steps=1)
    agent._policy.head.output.bias.copy_(torch.tensor([1e3, -1e3]))
    expected = [[limits[0], -limits[1]]]
    assert agent.act({"policy": [[1.0]]}).tolist() == Deployed(agent._policy)(torch.ones(1, 1)).tolist() == expected


@pytest.mark.parametrize(("trained", "given"), [(None, 0.25), (0.25, None)])
def test_a_run_goes_on_and_evaluates_whether_or_not_it_knew_of_the_clip(trained, given):
    agent = hotlap.train(partial(Wrapped, trained), **WRAPPED, steps=1, out="run")
    assert hotlap.evaluate(agent, partial(Wrapped, given), episodes=64)["return_mean"] == 10
    hotlap.resume("run", partial(Wrapped, given), steps=1024, quiet=True)
    assert read_metrics("run")[-1]["step"] == 1024


def test_a_run_from_before_the_clip_keeps_to_it_once_it_goes_on():
    hotlap.train(Wrapped, **WRAPPED, steps=1, out="run")
    started = hotlap.train(partial(Wrapped, 0.25), **WRAPPED, steps=1, init="run")
    for agent in (started, hotlap.resume("run", partial(Wrapped, 0.25), steps=1024, quiet=True)):
        assert agent.state_dict()["head.high"].tolist() == [0.25, 0.25]


def test_sac_does_not_take_the_clip_for_the_range_of_useful_actions():
    with pytest.raises(ConfigError, match="action_bounds"):
        hotlap.train(partial(Wrapped, 100), algo="sac", steps=1, quiet=True)


def test_resuming_restores_the_counters_that_curricula_follow():
    hotlap.train(Wrapped, **WRAPPED, steps=512, out="run")
    env = Wrapped()
    hotlap.resume("run", lambda: env, steps=1024, quiet=True)
    assert (env.unwrapped.common_step_counter, env.unwrapped._sim_step_counter) == (16, 64)
    assert env.episode_length_buf.unique().tolist() == list(range(10))


def test_the_step_counter_follows_from_the_steps_if_it_was_not_saved():
    env = Wrapped()
    engine(lambda: env)[0].load_state_dict(position_only({"env_steps": 24, "noise": 3}))
    assert env.unwrapped.common_step_counter == 24


def test_training_staggers_episodes_and_logs_only_whole_ones():
    collector, _ = engine(Wrapped, horizon=10)
    first, second = collector.next(), collector.next()
    assert first.truncated.any(1).all() and first.truncated.sum(0).tolist() == [1] * 64
    whole_from_the_start = int(first.truncated[-1].sum())
    assert (first.metrics["episodes"], second.metrics["episodes"]) == (whole_from_the_start, whole_from_the_start + 64)
    assert first.metrics["return_mean"] == second.metrics["return_mean"] == second.metrics["length_mean"] == 10


def test_evaluation_plays_whole_episodes():
    assert hotlap.evaluate(hotlap.train(Wrapped, **WRAPPED, steps=1), Wrapped, episodes=64)["length_mean"] == 10


def test_a_final_observation_in_the_observations_own_buffer_is_not_used():
    class Overwriting(Robots):
        def step(self, actions):
            obs, reward, done, extras = super().step(actions)
            return obs, reward, done, extras | {"final_obs": obs}

    assert engine(Overwriting, horizon=6)[0].next().final_obs["policy"].unique().tolist() == [2]
