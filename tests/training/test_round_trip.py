"""Any spaces survive training, saving, loading and exporting."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from helpers import TINY, assert_same_state, slow
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_export import Noise, open_export

import hotlap
from hotlap.deploy.exporting import FORMATS
from hotlap.envs.layouts import nested, parts_of

# Among them are names that Python, PyTorch's graphs or the exports themselves have a use for.
KEYS = [
    "arm",
    "left eye",
    "3d",
    "é",
    "in",
    "self",
    "input",
    "action",
    "view",
    "linear",
    "a.b",
    "a_b",
    "nan",
    "pytree",
    "recurrent_state",
]

shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
starts = st.integers(-3, 3)
choices = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=starts),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
    st.builds(
        lambda sizes, start: spaces.MultiDiscrete(sizes, start=np.full_like(sizes, start)),
        st.sampled_from([[2], [3, 3], [1, 4, 2], [[2, 3], [4, 2]]]),
        starts,
    ),
)
boxes = st.one_of(
    st.builds(spaces.Box, st.just(-2), st.just(5), shapes, st.sampled_from([np.float16, np.float32, np.float64])),
    st.builds(spaces.Box, st.just(-np.inf), st.just(np.inf), shapes),
    st.builds(spaces.Box, st.just(-4), st.sampled_from([2, 100]), shapes, st.sampled_from([np.int8, np.int64])),
    st.builds(spaces.Box, st.just(1), st.sampled_from([3, 200]), shapes, st.sampled_from([np.uint8, np.uint16])),
    st.builds(spaces.Box, st.just(0), st.just(1), shapes, st.just(bool)),
)
images = st.builds(
    lambda shape, kind: spaces.Box(0, kind[0], shape, kind[1]),
    st.sampled_from([(10, 5), (10, 5, 3), (2, 6, 7), (2, 6, 6, 3)]),
    st.sampled_from([(255, np.uint8), (1, np.float32), (1, bool)]),
)


def nests(leaves):
    def containers(inner):
        return st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3)) | st.builds(
            spaces.Dict, st.dictionaries(st.sampled_from(KEYS), inner, min_size=1, max_size=3)
        )

    return st.one_of(containers(containers(leaves) | leaves), leaves)


def assert_alike(first, second):
    assert type(first) is type(second)
    if isinstance(first, dict | tuple):
        assert len(first) == len(second)
        for key in first if isinstance(first, dict) else range(len(first)):
            assert_alike(first[key], second[key])
    else:
        assert first.shape == second.shape
        np.testing.assert_allclose(first.astype(float), second.astype(float), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*Casting input x")
@pytest.mark.parametrize("format", [name if name == "torchscript" else slow(name) for name in FORMATS])
@settings(max_examples=4)
@example(
    observations=spaces.Dict({key: spaces.Discrete(2) for key in KEYS}),
    actions=spaces.Discrete(3),
    memory="gru",
    shared=False,
)
@given(
    observations=nests(boxes | choices | images),
    actions=nests(boxes | choices),
    memory=st.sampled_from(["none", "lstm", "gru"]),
    shared=st.booleans(),
)
def test_random_spaces(format, observations, actions, memory, shared):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        model = {"hidden": [8], "memory": memory, "shared": shared} | ({} if memory == "none" else {"memory_size": 4})
        options = {**TINY, "model": model, "algo.lr": 0.02, "out": Path(folder, "run")}
        trained = hotlap.train(lambda: Noise(observations, actions), **options, steps=64)
        loaded = hotlap.load(trained.folder)
        assert_same_state(loaded, trained)
        run, about = open_export(hotlap.export(trained.folder, format))

    observations.seed(0)
    state = {each["name"]: np.zeros((3, *each["shape"]), "f") for each in about["inputs"] if each["role"] == "state"}
    for _ in range(3):
        samples = [observations.sample() for _ in range(3)]
        obs = concatenate(observations, samples, create_empty_array(observations, 3))
        expected = loaded.act(obs)
        assert all(actions.contains(row) for row in iterate(batch_space(actions, 3), expected))

        parts = parts_of(about["observation_layout"], obs) | state
        outputs = run({each["name"]: parts[each["name"]].astype(each["dtype"]) for each in about["inputs"]})
        if state:
            state = dict.fromkeys(state, outputs.pop(about["outputs"][-1]["name"]))
        assert_alike(nested(about["action_layout"], outputs), expected)
