from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from helpers import assert_same_state, read_metrics, slow

import hotlap
from hotlap.config.configuring import configure
from hotlap.config.targets import names_no_code, resolve_target
from hotlap.envs.adapters import atari
from hotlap.envs.adapters.atari import Atari, AtariConfig

ale_py = pytest.importorskip("ale_py")


def game(cartridge, slots=1, seed=0, **settings):
    env = Atari(cartridge, AtariConfig(**settings), slots)
    return env, env.reset(seed)


def moves(count, slots, classes, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(classes, size=(count, slots)))


def test_the_learner_gets_signs_and_lives_while_the_score_is_the_whole_games():
    """Against ale-py's environment with nothing changed. Space Invaders has three lives, and pays 5 to 200 a hit."""
    env, _ = game("space_invaders", fire=False)
    plain = ale_py.AtariVectorEnv("space_invaders", 1, reward_clipping=False, use_fire_reset=False)
    plain.reset(seed=0)
    rewards, ends = [], 0
    for action in moves(3000, 1, 6):
        step, (obs, reward, over, *_) = env.step(action), plain.step(action.numpy())
        rewards, ends = [*rewards, reward.item()], ends + step.terminated.item()
        assert step.reward.item() == (reward.item() > 0)
        if over:
            break
        assert np.array_equal(step.obs["obs"], obs)
        assert step.episode_length.item() == 0
    assert (step.episode_return.item(), step.episode_length.item(), ends) == (sum(rewards), len(rewards), 3)
    assert max(rewards) >= 10


@pytest.mark.parametrize(("episodic_life", "ends"), [(True, 5), (False, 1)])
def test_fire_is_pressed_after_each_lost_life(episodic_life, ends):
    """Breakout waits for it, so a policy that does nothing would otherwise never lose its five lives."""
    env, _ = game("breakout", episodic_life=episodic_life)
    steps = [env.step(torch.zeros(1, dtype=torch.int64)) for _ in range(130)]
    assert sum(step.terminated.item() for step in steps) == ends
    assert sum(step.episode_length.item() > 0 for step in steps) == 1


@pytest.mark.parametrize("limit", ["max_frames", "stuck_frames"])
def test_a_limit_truncates_with_the_last_stack_and_starts_a_new_game(limit):
    env, first = game("pong", **{limit: 40})
    *_, before, last, after = (env.step(action) for action in moves(11, 1, 6))
    assert [each.truncated.item() for each in (before, last, after)] == [False, True, False]
    assert (last.terminated.item(), last.episode_length.item()) == (False, 10)
    assert torch.equal(last.final_obs["obs"][:, :3], before.obs["obs"][:, 1:])
    for step in (first, last):
        assert step.obs["obs"][0].flatten(1).any(1).tolist() == [False, False, False, True]


@pytest.mark.slow
def test_replaying_the_actions_restores_games_that_were_seeded_at_different_times(monkeypatch):
    monkeypatch.setattr(atari, "RESEED_STEPS", 200)
    (env, _), (other, _) = (game("breakout", 2, seed, sticky_actions=0.25) for seed in (0, 9))
    for action in moves(520, 2, 4):
        env.step(action)
    state = env.state_dict()
    assert 0 < state["steps"].min() < state["steps"].max() < 520
    other.load_state_dict(state)
    games = 0
    for action in moves(300, 2, 4, seed=1):
        ours, theirs = env.step(action), other.step(action)
        for field in ("obs", "reward", "terminated", "episode_return", "episode_length"):
            torch.testing.assert_close(getattr(ours, field), getattr(theirs, field), rtol=0, atol=0)
        games += ours.episode_length.count_nonzero()
    assert games >= 2


@pytest.mark.slow
def test_the_picture_is_the_first_slots_game_in_colour():
    env, _ = game("pong", 2, sticky_actions=0.25, stuck_frames=200, size=160, grayscale=False)
    for number, action in enumerate(moves(90, 2, 6)):
        step = env.step(action)
        if number % 30 == 29:
            picture = torch.from_numpy(env.render()[::3, ::3].copy()).permute(2, 0, 1).float()
            # Only the height was shrunk, which keeps the mean of each column.
            seen = step.obs["obs"][0, -1].permute(2, 0, 1).float()
            torch.testing.assert_close(picture.mean(1), seen.mean(1), rtol=0, atol=0.3)
            assert (picture.mean(1) - step.obs["obs"][1, -1].float().mean(0).T).abs().max() > 1


@pytest.mark.parametrize(
    ("typed", "hint"),
    [("Pongg", "mean 'Pong'"), ("ALE/MsPacman-v5", "mean 'MsPacman'"), ("QbertNoFrameskip-v4", "mean 'Qbert'")]
    + [(typed, "The games are Adventure, ") for typed in ("", "Warlords")],
)
def test_an_unknown_game_gets_a_suggestion(typed, hint):
    with pytest.raises(hotlap.ConfigError, match=hint):
        resolve_target(f"atari:{typed}")


def test_a_game_has_one_name_and_needs_no_trust():
    target = resolve_target("atari:space_invaders")
    assert target.name == "atari:SpaceInvaders"
    assert names_no_code(target.name)
    assert target.for_evaluation({}) == {"stuck_frames": 18_000}


def test_each_algorithm_has_its_own_settings():
    ppo, dqn, pqn = (configure("atari:Pong", {"algo": {"name": name}})[0] for name in ("ppo", "dqn", "pqn"))
    assert (ppo.num_envs, ppo.algo.horizon, ppo.algo.epochs, ppo.algo.clip.start) == (8, 128, 4, 0.1)
    assert (dqn.algo.batch_size, dqn.num_envs / dqn.algo.updates_per_step, pqn.algo.q_lambda) == (32, 4, 0.65)
    assert [(each.model.hidden, each.model.cnn.layer_norm) for each in (ppo, dqn, pqn)] == [((), 0), ((), 0), ((), 1)]


SMALL = {"num_envs": 2, "env": {"size": 36, "sticky_actions": 0.25, "max_frames": 100}, "quiet": True}
ALGORITHMS = {
    "ppo": {"horizon": 16, "clip": 0.1, "schedule": "constant"},
    "pqn": {"horizon": 16, "epsilon_start": 0.5, "epsilon_end": 0.5, "schedule": "constant"},
    "dqn": {"horizon": 16, "warmup_steps": 32, "buffer_size": 80, "updates_per_step": 0.25},
}


@pytest.mark.parametrize("name", [*map(slow, ALGORITHMS)])
def test_a_recipe_trains_resumes_exactly_and_exports(name, command):
    settings = SMALL | {"algo": {"name": name} | ALGORITHMS[name]}
    whole = hotlap.train("atari:Breakout", **settings, steps=160)
    hotlap.train("atari:Breakout", **settings, steps=96, out="run")
    assert_same_state(hotlap.resume("run", steps=160, quiet=True), whole)
    assert read_metrics("run")[-1]["length_mean"] == 25
    assert command("export", "run", "--format", "onnx").returncode == 0


@pytest.mark.slow
def test_a_stuck_policy_is_scored_and_filmed():
    agent = hotlap.train("atari:Breakout", num_envs=1, algo={"horizon": 8}, steps=8, quiet=True)
    env = {"fire": False, "stuck_frames": 40}  # No ball can reach a brick so soon.
    scores = hotlap.evaluate(agent, episodes=2, env=env)
    assert (scores["return_mean"], scores["length_mean"]) == (0, 10)
    film = imageio.mimread(hotlap.play(agent, video=Path("game.mp4"), env=env))
    assert (len(film), film[0].shape) == (10, (630, 480, 3))
