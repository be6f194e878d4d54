"""`batched:ID`, beside Gymnasium's own environments."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, TINY_ARGUMENTS, read_metrics
from scipy import stats

import hotlap
from hotlap.config.targets import resolve_target
from hotlap.envs.tensor.classic import TASKS

# Each task has the bounds of states to begin from, which reach every clip, wrap and ending.
STATES = {
    "CartPole-v1": ([-2.4, -3, -0.2, -3], [2.4, 3, 0.2, 3]),
    "Pendulum-v1": ([-np.pi, -8], [np.pi, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -4 * np.pi, -9 * np.pi], [np.pi, np.pi, 4 * np.pi, 9 * np.pi]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
OPTIONS = [
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Pendulum-v1", {"g": 3.7}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.03}),
]


def make(name, num_envs, **settings):
    return resolve_target(name).make(settings, num_envs, False, False)


def states_of(env):
    return torch.stack(list(env.state.values()), 1).double().numpy()


def random_actions(task, count):
    space = gym.vector.utils.batch_space(gym.make(task).action_space, count)
    space.seed(0)
    return space.sample()


@pytest.mark.parametrize("task", TASKS)
def test_the_spec_and_limits_are_gymnasiums(task):
    ours, theirs = make(f"batched:{task}", 2), make(f"gym:{task}", 2)
    assert ours.spec == theirs.spec.model_copy(update={"action_layout": None})
    assert ours.frames_per_second == theirs.frames_per_second
    assert ours.time_limit == gym.spec(task).max_episode_steps


@pytest.mark.parametrize(("task", "options"), [*((task, {}) for task in STATES), *OPTIONS])
def test_a_step_from_anywhere_is_gymnasiums(task, options):
    count = 1000
    ours, theirs = make(f"batched:{task}", count, **options), gym.make(task, **options).unwrapped
    ours.reset(0)
    states = np.random.default_rng(0).uniform(*STATES[task], (count, len(ours.state))).astype(np.float32)
    for values, column in zip(ours.state.values(), states.T, strict=True):
        values.copy_(torch.from_numpy(column))
    actions, expected = random_actions(task, count), []
    for state, action in zip(states, actions, strict=True):
        theirs.reset()
        theirs.state = state.astype(float)
        expected.append(theirs.step(action)[:3])
    obs, reward, terminated = map(np.array, zip(*expected, strict=True))
    step = ours.step(torch.from_numpy(actions))
    # At its highest speeds, Acrobot's one step of 0.2 s multiplies an error by thousands.
    error = np.abs(step.final_obs["obs"].numpy() - obs).max(1)
    assert np.median(error) < 1e-5 and error.max() < (5e-3 if task == "Acrobot-v1" else 2e-6)
    np.testing.assert_allclose(step.reward, reward, rtol=1e-6, atol=1e-6)
    assert step.terminated.tolist() == terminated.tolist() and terminated.any() == (task != "Pendulum-v1")


@pytest.mark.parametrize("task", TASKS)
def test_whole_episodes_are_gymnasiums(task):
    """The two run freely from each start, and both have the same limit."""
    ours, theirs = make(f"batched:{task}", 1, max_episode_steps=25), gym.make(task, max_episode_steps=25)
    ours.reset(0)
    ended, truncations = True, 0
    for action in random_actions(task, 150):
        if ended:
            theirs.reset()
            theirs.unwrapped.state = states_of(ours)[0]
        obs, reward, terminated, truncated, _ = theirs.step(action)
        step, ended = ours.step(torch.as_tensor(action)[None]), terminated or truncated
        np.testing.assert_allclose((step.final_obs if ended else step.obs)["obs"][0], obs, atol=2e-4)
        assert (step.terminated.item(), step.truncated.item()) == (terminated, truncated)
        assert step.reward.item() == pytest.approx(reward, abs=1e-3)
        truncations += truncated
    assert truncations


@pytest.mark.parametrize("task", TASKS)
def test_episodes_start_as_gymnasiums_do(task):
    ours, theirs = make(f"batched:{task}", 1000, max_episode_steps=1), gym.make(task).unwrapped
    theirs.reset(seed=0)
    expected = np.array([theirs.reset() and theirs.state for _ in range(1000)], float)
    ours.reset(0)
    first = states_of(ours)
    ours.step(torch.from_numpy(random_actions(task, 1000)))
    for states in (first, states_of(ours)):
        assert stats.ks_2samp(states, expected, method="asymp").pvalue.min() > 1e-3
        np.testing.assert_allclose(np.ptp(states, axis=0), np.ptp(expected, axis=0), rtol=0.02)
    both = np.hstack([first, states_of(ours)])
    varied = both[:, both.std(0) > 0].T
    assert np.abs(np.corrcoef(varied) - np.eye(len(varied))).max() < 0.12


@pytest.mark.parametrize("task", TASKS)
def test_it_is_drawn_as_gymnasium_draws_it(task, monkeypatch):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    ours, theirs = make(f"batched:{task}", 2), gym.make(task, render_mode="rgb_array").unwrapped
    ours.reset(0)
    theirs.reset(seed=1)
    elsewhere, theirs.state = theirs.render(), states_of(ours)[0]
    assert np.array_equal(ours.render(), theirs.render()) and not np.array_equal(ours.render(), elsewhere)
    ours.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["batched:Pendulum"], "batched:Acrobot-v1, batched:CartPole-v1, batched:MountainCar-v0, batched:Mountain"),
        (["batched:Pendulum-v1", "env.length_of_rod=2"], "Choose from: env.g, env.max_episode_steps."),
        (["batched:Pendulum-v1", "env.g=moon"], "Bad value 'moon' for 'env.g'"),
        (["batched:Pendulum-v1", "subprocesses=true"], "subprocesses=true is for"),
    ],
)
def test_what_does_not_exist_is_refused(arguments, message, command):
    result = command("train", *arguments)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.slow
def test_a_strangers_run_resumes_plays_and_exports(command, monkeypatch, tmp_path):
    settings = ["steps=32", "compile=off", "env.max_episode_steps=3", "out=run"]
    assert command("train", "batched:Pendulum-v1", *TINY_ARGUMENTS, *settings).returncode == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    for words in (
        ["resume", "run", "steps=64"],
        ["play", "run", "--video", "a.gif"],
        ["export", "run", "--format", "pt2"],
    ):
        result = command(*words)
        assert result.returncode == 0 and "restart" not in result.stderr, result.stderr
    assert [line["length_mean"] for line in read_metrics("run")] == [3, 3] and Path("a.gif").exists()


@pytest.mark.slow
def test_a_policy_that_learned_here_balances_gymnasiums_pole():
    algo = {"horizon": 32, "epochs": 4, "minibatches": 2, "lr": 5e-3}
    agent = hotlap.train("batched:CartPole-v1", num_envs=64, steps=40_000, algo=algo, compile="off", quiet=True)
    assert hotlap.evaluate(agent, "gym:CartPole-v1", episodes=4, env={"max_episode_steps": 200})["return_mean"] > 180


@pytest.mark.slow
@pytest.mark.parametrize("spread", ["workers", "learners"])
def test_other_processes_collect_it_and_save_their_state(spread):
    settings = TINY | {spread: 2, "compile": "kernels", "env": {"max_episode_steps": 5}}
    hotlap.train("batched:Pendulum-v1", **settings, steps=64, out="run")
    assert [(line["episodes"], line["length_mean"]) for line in read_metrics("run")] == [(4, 5), (12, 5)]
    manifests = [file.read_text() for file in Path("run/checkpoints").rglob("*.json")]
    assert max(text.count('"age":') for text in manifests) == 2  # These are the ages of each process's episodes.
