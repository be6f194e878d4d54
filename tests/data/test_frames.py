from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_state, slow, tiny
from hypothesis import given
from hypothesis import strategies as st

import hotlap
from hotlap.algos.parts import replay_sampler
from hotlap.data import frames, replay, ring


class Slides(hotlap.Env):
    """Stacks of three frames of noise. An episode starts on zeros, and may end either way at any step."""

    def __init__(self, stacked=True, slots=4):
        groups = {
            "film": hotlap.Group(shape=(3, 5), dtype="uint8", stacked=stacked),
            "clock": hotlap.Group(shape=(1,)),
        }
        self.spec = hotlap.Spec(slots=slots, observations=groups, action=hotlap.DiscreteAction(classes=2))

    def reset(self, seed):
        self.seed, self.time, self.film = seed, 0, torch.zeros(self.spec.slots, 3, 5, dtype=torch.uint8)
        return hotlap.Step.first(self._observe())

    def step(self, action):
        self.time += 1
        rng, slots = np.random.default_rng([self.seed, self.time]), self.spec.slots
        self.film = torch.cat([self.film[:, 1:], torch.from_numpy(rng.integers(256, size=(slots, 1, 5))).byte()], 1)
        final, (terminated, truncated) = self._observe(), torch.from_numpy(rng.random((2, slots)) < 0.1)
        self.film[terminated | truncated] = 0
        reward, valid = (action == self.film[:, 0, 0] % 2).float(), torch.ones(slots, dtype=torch.bool)
        flags = {"terminated": terminated, "truncated": truncated, "valid": valid}
        return hotlap.Step(obs=self._observe(), reward=reward, final_obs=final, **flags)

    def _observe(self):
        return {"film": self.film.clone(), "clock": torch.full((self.spec.slots, 1), self.time % 7.0)}

    def state_dict(self):
        return {"seed": self.seed, "time": self.time, "film": self.film}

    def load_state_dict(self, state):
        self.seed, self.time, self.film = state["seed"], state["time"], state["film"].clone()


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 3), st.integers(8, 60), st.sampled_from([0, 0.1, 1]))
def test_any_stacks_come_back_as_they_were_given(seed, depth, slots, capacity, fresh):
    """`fresh` is the chance that a stack shares nothing with the one before. Frames also recur by chance."""
    rng, given = np.random.default_rng(seed), np.zeros((0, depth, 1), np.uint8)
    make = partial(frames.FrameRing, {"film": torch.from_numpy(given)}, capacity, ["film"], slots)
    stored, stacks = make(), np.zeros((slots, depth, 1), np.uint8)
    for step in range(80):
        noise = rng.integers(200, size=stacks.shape, dtype=np.uint8)
        shifted = np.concatenate([stacks[:, 1:], noise[:, :1]], 1)
        stacks = np.where(rng.random((slots, 1, 1)) < fresh, noise, shifted)
        present = stacks[rng.random(slots) < 0.9]
        stored.append({"film": present})
        given = np.concatenate([given, present])
        if step == 50:
            saved, stored = stored.state_dict(), make()
            stored.load_state_dict(saved)
        rows = np.arange(max(len(given) - capacity, 0), len(given))
        assert np.array_equal(stored.read(rows, {})["film"], given[rows])
    assert np.array_equal(stored.read_column("film", rows), given[rows])


def test_a_frame_takes_memory_and_disk_once():
    film = np.random.default_rng(0).integers(256, size=(503, 8, 84, 84), dtype=np.uint8)
    stored = frames.FrameRing({"film": torch.zeros(0, 4, 84, 84, dtype=torch.uint8)}, 3000, ["film"], 8)
    for t in range(500):
        stored.append({"film": film[t : t + 4].swapaxes(0, 1)})
    kept = stored._frames["film"].ring
    assert kept.written == 503 * 8
    assert kept.columns["frames"].nbytes < 1.12 * 3000 * 84 * 84
    blocks = [read() for read in stored.state_dict()["blocks"].readers.values()]
    assert sum(values.nbytes for block in blocks for values in block.values()) < 1.03 * 3000 * 84 * 84
    group = hotlap.Group(shape=(4, 84, 84), dtype="uint8", stacked=True)
    assert frames.stored_bytes(group) == stored.row_bytes == 84 * 84 + 4 * 8


SETTINGS = tiny("dqn", n_step=3, buffer_size=110)


@pytest.mark.parametrize("arrays", [True, False], ids=["cpu", "as on a gpu"])
def test_dqn_learns_and_resumes_exactly_as_from_whole_stacks(arrays, monkeypatch):
    monkeypatch.setattr(ring, "BLOCK_BYTES", 1000)
    expected = hotlap.train(partial(Slides, stacked=False), **SETTINGS, steps=384)
    for module in () if arrays else (ring, frames, replay, replay_sampler):
        monkeypatch.setattr(module, "cheap_view", lambda values: values)
    hotlap.train(Slides, **SETTINGS, steps=224, out="run")
    assert any(b"frames" in path.read_bytes() for path in Path("run").glob("**/*observations-blocks*"))
    assert_same_state(hotlap.resume("run", steps=384, quiet=True), expected)


@pytest.mark.parametrize(
    "extra", [{}, slow({"workers": 2, "num_envs": 8} | {"algo": SETTINGS["algo"] | {"buffer_size": 300}})]
)
def test_a_branch_keeps_the_latest_stacks_in_a_buffer_of_another_size(extra):
    def branched(stacked):
        first = hotlap.train(Slides, **SETTINGS | extra, env={"stacked": stacked}, steps=320)
        smaller = {"buffer_size": 180 if extra else 90}
        return hotlap.train(Slides, branch=str(first.folder), algo=smaller, steps=448, quiet=True)

    assert_same_state(branched(True), branched(False))


def test_a_stack_needs_a_dimension_of_frames():
    with pytest.raises(ValueError, match="number of frames"):
        hotlap.Group(stacked=True)
