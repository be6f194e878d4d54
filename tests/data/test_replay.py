from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_state, off_policy, read_metrics, tiny
from hypothesis import given
from hypothesis import strategies as st
from test_adapters import MODES, counters
from test_export import Noise
from toys import Aim, Echo, Scripted, box

import hotlap
from hotlap.algos.parts import replay_sampler
from hotlap.data import replay, ring


def stored(replay, count=4000):
    """The distinct (observation, reward, discount, next observation), with no next one where it doesn't count."""
    rows = replay.sample(count, torch.Generator().manual_seed(0))
    name = next(iter(rows.obs))
    successor = torch.where(rows.discount > 0, rows.next_obs[name][:, 0], -1)
    table = torch.stack([rows.obs[name][:, 0], rows.reward, rows.discount, successor], 1)
    return {tuple(row) for row in table.tolist()}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("ending", "n", "expected"),
    [
        ("truncated", 1, {(0, 1, 0.5, 1), (1, 2, 0.5, 2), (2, 3, 0.5, 3)}),
        ("both", 1, {(0, 1, 0.5, 1), (1, 2, 0, -1), (1, 2, 0.5, 2), (2, 3, 0, -1)}),
        ("truncated", 2, {(0, 2, 0.25, 2), (1, 2, 0.5, 2), (1, 3.5, 0.25, 3), (2, 3, 0.5, 3)}),
        ("terminated", 3, {(0, 2, 0, -1), (1, 2, 0, -1), (0, 2.75, 0, -1), (1, 3.5, 0, -1), (2, 3, 0, -1)}),
    ],
)
def test_transitions_by_hand_in_every_autoreset_mode(mode, ending, n, expected):
    """From counters that run to 2 and to 3, in an array that they overwrite."""
    collector, dqn = off_policy(counters(mode, ending), "dqn", copies=2, horizon=5, n_step=n, gamma=0.5)
    for _ in range(4):
        dqn.observe(collector.next())
    assert stored(dqn.replay) == expected


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 5), st.integers(0, 30))
def test_the_ring_holds_the_latest_transitions_of_any_history(seed, n, horizon, spare):
    """Against returns summed one step at a time. Each observation is a serial number, and invalid ones are NaN."""
    rng, history = np.random.default_rng(seed), []

    def tamper(number, step):
        if number:
            step.terminated, step.truncated = torch.from_numpy(rng.random((2, 4)) < 0.15)
            step.reward, step.final_obs["seen"][:, 0] = torch.from_numpy(rng.integers(9, size=4)).float(), 1000 + number
            step.valid = ~(step.terminated | step.truncated | ~history[-1].valid) | torch.from_numpy(
                rng.random(4) < 0.6
            )
        step.obs["seen"][:, 0] = torch.where(step.valid, 4 * number + torch.arange(4), torch.nan)
        history.append(step)

    size = 8 * (horizon + n) + spare
    collector, sac = off_policy(
        partial(Scripted, tamper), "sac", horizon=horizon, n_step=n, gamma=0.5, buffer_size=size
    )
    while len(history) < 40:
        sac.observe(collector.next())

    expected = []
    for t, slot in np.ndindex(len(history) - n, 4):
        total, discount = 0.0, 1.0
        for ahead in range(t + 1, t + n + 1):
            step = history[ahead]
            total, discount = total + discount * step.reward[slot].item(), discount * 0.5 * (not step.terminated[slot])
            if step.terminated[slot] or step.truncated[slot]:
                break
        successor = -1 if not discount else 1000 + ahead if step.truncated[slot] else 4 * ahead + slot
        expected += [(4 * t + slot, total, discount, successor)] * bool(history[t].valid[slot])
    assert size // 5 < len(sac.replay) <= size
    assert stored(sac.replay) == set(expected[-len(sac.replay) :])


def test_images_are_stored_once_as_bytes():
    camera = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    collector, dqn = off_policy(partial(Noise, camera, spaces.Discrete(2)), "dqn", buffer_size=500)
    batch = collector.next()
    dqn.observe(batch)
    (pixels,) = dqn.replay._observations.columns.values()
    assert pixels.nbytes == 500 * 12 * 12 * 3
    assert dqn.replay._observations.written == 9 * 4 + batch.truncated.sum()
    assert 500 * replay.row_bytes(dqn.policy.spec, dqn.policy.groups, action_bytes=8) < 1.1 * pixels.nbytes


def test_a_buffer_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(hotlap.ConfigError, match=r"replay buffer needs about 4,028\.0 GB.*algo\.buffer_size"):
        hotlap.train(partial(Noise, box(1000), box(1, bound=1)), **tiny("sac", buffer_size=10**9), out="run")
    assert not Path("run").exists()


def test_masks_count_towards_the_size():
    with pytest.raises(hotlap.ConfigError, match=r"needs about 1,436\.0 GB"):
        hotlap.train(partial(Noise, box(1), spaces.Discrete(1400)), **tiny("dqn", buffer_size=10**9))


def blocks(run):
    return [{file.name: file for file in each.glob("*replay*")} for each in sorted(Path(run).glob("checkpoints/0*"))]


def test_a_checkpoint_writes_only_the_new_blocks_and_resumes_from_them(monkeypatch):
    monkeypatch.setattr(ring, "BLOCK_BYTES", 256)
    settings = tiny("sac", n_step=3) | {"checkpoint_seconds": 0}
    hotlap.train(Aim, **settings, steps=320, out="run")
    *_, older, newer = blocks("run")
    linked = [name for name in newer if name in older and newer[name].samefile(older[name])]
    assert len(linked) > 0.6 * len(newer) > 10
    assert_same_state(hotlap.resume("run", steps=480, quiet=True), hotlap.train(Aim, **settings, steps=480))


def test_a_damaged_block_costs_only_the_buffer(caplog):
    before = hotlap.train(Aim, **tiny("sac"), steps=96, out="run")
    max(blocks("run")[-1].values()).write_bytes(b"broken")
    assert_same_state(hotlap.load("run"), before)
    hotlap.resume("run", steps=128, quiet=True)
    assert "the replay buffer starts empty" in caplog.text
    assert [line["replay_rows"] for line in read_metrics("run")] == [32, 64, 96, 32]


@pytest.mark.parametrize(("name", "make_env", "n"), [("sac", Aim, 1), ("dqn", Echo, 3)])
def test_rings_of_tensors_as_on_a_gpu_learn_and_resume_alike(name, make_env, n, monkeypatch):
    settings = tiny(name, n_step=n, buffer_size=110)
    hotlap.train(make_env, **settings, steps=160, out="arrays")
    expected = hotlap.resume("arrays", steps=256, quiet=True)
    for module in (ring, replay, replay_sampler):
        monkeypatch.setattr(module, "cheap_view", lambda values: values)
    hotlap.train(make_env, **settings, steps=160, out="run")
    assert_same_state(hotlap.resume("run", steps=256, quiet=True), expected)
