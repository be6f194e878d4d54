"""Reading recorded episodes, and the transitions that they become."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from hotlap import ConfigError, ModelConfig
from hotlap.data.recorded.reading import naming_data, read_dataset
from hotlap.data.recorded.spaces import fitted, inferred_spec
from hotlap.data.recorded.tape import Tape
from hotlap.data.replay import Replay, map_rows
from hotlap.envs.spaces import spec_from_spaces
from hotlap.envs.spec import ContinuousAction, DiscreteAction, require_same_spaces
from hotlap.evaluation.held_out import HeldOut
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy

CPU, LINE = torch.device("cpu"), spaces.Box(-np.inf, np.inf, (1,))


def columns(**changes):
    """Row i observes i and pays 10 * i. Row 2 terminates, row 5 meets a time limit, and the file stops at row 7."""
    rows = np.arange(8)
    usual = {"observations": rows[:, None] * 1.0, "actions": rows[:, None] / 4 - 0.5, "rewards": 10.0 * rows}
    usual |= {"terminals": rows == 2, "timeouts": rows == 5}
    return {key: values for key, values in (usual | changes).items() if values is not None}


def read(save=np.savez, **changes):
    save("logs.npz", **columns(**changes))
    return read_dataset("logs.npz")


def policy_for(data, spec=None, slots=1, **model):
    spec = (spec or data.spec or inferred_spec(data)).model_copy(update={"slots": slots})
    return build_policy(spec, ModelConfig(hidden=(4,), **model), Networks(), 0)


def transitions(data, spec=None, slots=1, n=1):
    """The (observation, reward, discount, next observation) of all that reaches a replay buffer, with gamma = 0.5."""
    policy = policy_for(data, spec, slots)
    replay = Replay(policy.spec, policy.groups, policy.head.empty_actions(1), 100, 0.5, n)
    for batch in Tape(fitted(data, policy.spec, policy.groups), policy, CPU, 0).once_through(slots, n or 1):
        replay.add(batch)
    rows, group = replay.empty(len(replay)), policy.groups[0]
    replay.read(np.arange(len(replay)), map_rows(torch.Tensor.numpy, rows))
    parts = (rows.obs[group], rows.reward, rows.discount, rows.next_obs[group])
    found = zip(*(each.flatten().tolist() for each in parts), strict=True)
    return sorted(
        (obs, reward, discount, following if discount else None) for obs, reward, discount, following in found
    )


STEPS = [(0, 0, 0.5, 1), (1, 10, 0.5, 2), (2, 20, 0, None), (3, 30, 0.5, 4), (4, 40, 0.5, 5), (6, 60, 0.5, 7)]
SUCCESSORS = np.array([1, 2, -1, 4, 5, 5.5, 7, 8])[:, None]


@pytest.mark.parametrize("slots", [1, 2, 4, 9])
def test_a_row_with_no_successor_is_no_transition(slots):
    assert transitions(read(), slots=slots) == STEPS


@pytest.mark.parametrize("timeouts", [np.arange(8) == 5, None])
def test_a_time_limit_or_a_break_in_the_chain_bootstraps_from_its_own_successor(timeouts):
    found = transitions(read(next_observations=SUCCESSORS, timeouts=timeouts))
    assert found == sorted([*STEPS, (5, 50, 0.5, 5.5), (7, 70, 0.5, 8)])


@pytest.mark.parametrize("n", [3, None])
def test_summed_returns_stop_at_each_episodes_end(n, monkeypatch):
    monkeypatch.setattr("hotlap.data.recorded.tape.PIECE_ROWS", 2)
    first = [(0, 0 + 5 + 5, 0, None), (1, 10 + 10, 0, None), (2, 20, 0, None)]
    assert transitions(read(), n=n) == [*first, (3, 30 + 20, 0.25, 5), (4, 40, 0.5, 5), (6, 60, 0.5, 7)]


def test_terminals_that_mark_every_end_leave_time_limits_as_they_are():
    rows = np.arange(8)
    data = read(terminals=np.isin(rows, (2, 5, 7)), timeouts=np.isin(rows, (5, 7)))
    assert transitions(data) == STEPS
    assert transitions(read(timeouts=np.isin(rows, (2, 5)))) == STEPS  # Otherwise, a real end outranks a time limit.


@pytest.mark.parametrize(
    "changes",
    [
        {"save": np.savez_compressed},
        {"rewards": 10 * np.arange(8)[:, None], "terminals": (np.arange(8) == 2)[:, None].astype(np.float32)},
        {"observations": np.arange(8, dtype=">f8"), "actions": np.arange(8, dtype=np.float16) / 4 - 0.5},
        {"observations": np.arange(8, dtype=np.int16)[:, None], "infos": np.array([{}] * 8)},
    ],
)
def test_the_usual_ways_to_save_give_the_same_transitions(changes):
    assert transitions(read(**changes)) == STEPS


def test_successors_with_more_digits_do_not_break_the_chain():
    tenths = np.arange(9)[:, None] / 10
    assert read(observations=tenths[:8].astype(np.float32), next_observations=tenths[1:]).lengths.tolist() == [3, 3, 2]


def with_value(key, row, value):
    values = columns()[key].astype(float)
    values[row] = value
    return {key: values}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "lacks the key 'rewards'"),
        ({"actions": np.zeros((7, 1))}, "'actions' has 7 rows and 'rewards' has 8, so row 7"),
        (with_value("observations", 6, np.nan), "'observations' has NaN in row 6"),
        (with_value("rewards", 3, 1e300), "'rewards' has 1e.300 in row 3"),
        (with_value("terminals", 4, 0.99), "'terminals' has 0.99 in row 4"),
        (with_value("actions", 1, 2.5), "'actions' has 2.5 in row 1, which is outside the action space, from -2 to 2"),
        ({"actions": np.zeros((8, 2))}, r"A row of 'actions' has the shape \(2,\), but its space has \(1,\)"),
        ({"observations": np.array([{"a": 1}] * 8)}, "never unpickles"),
        ({"rewards": np.array(["a"] * 8)}, "'rewards' must have a row of numbers"),
        ({"rewards": np.zeros((8, 2))}, "'rewards' must have one number in each row"),
        ({"timeouts": None, "truncations": np.zeros(8)}, "Save that as 'timeouts'"),
        ({"next_observations": np.zeros((8, 2))}, "but 'next_observations' has"),
        ({"terminals": np.zeros(8), "timeouts": np.ones(8)}, "No row has a successor"),
        ({key: values[:0] for key, values in columns().items()}, "no rows"),
    ],
)
def test_a_mistake_is_named_with_its_row(changes, message):
    with pytest.raises(ConfigError, match=f"^data=logs.npz: .*{message}"), naming_data("logs.npz"):
        fitted(read(**changes), spec_from_spaces(LINE, spaces.Box(-2, 2, (1,)), 1), ["obs"])


@pytest.mark.parametrize("action", [3, -1, 0.5])
def test_a_choice_outside_its_space_is_named(action):
    data = read(actions=np.where(np.arange(8) == 4, action, 1))
    with pytest.raises(
        ConfigError, match=f"{action} in row 4, which is outside its space of whole numbers from 0 to 2"
    ):
        fitted(data, spec_from_spaces(LINE, spaces.Discrete(3), 1), ["obs"])


@pytest.mark.parametrize(
    ("rows", "message"), [(10**13, "too large: it takes 40,000.0 GB"), (10**6, "damaged.*declares")]
)
def test_a_header_is_judged_before_anything_is_read(rows, message):
    np.savez("logs.npz", **columns(observations=None))
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (rows,)}
    )
    with zipfile.ZipFile("logs.npz", "a") as archive:
        archive.writestr("observations.npy", header.getvalue())
    with pytest.raises(ConfigError, match=message):
        read_dataset("logs.npz")


def test_a_file_that_was_cut_short_is_refused():
    read()
    Path("logs.npz").write_bytes(Path("logs.npz").read_bytes()[:-40])
    with pytest.raises(ConfigError, match="damaged, or not what numpy"):
        read_dataset("logs.npz")


@pytest.mark.parametrize("actions", [np.arange(8) % 3, np.arange(8)[:, None] % 3.0, np.arange(8, dtype=np.uint8) % 3])
def test_whole_numbers_are_inferred_to_be_choices(actions):
    assert inferred_spec(read(actions=actions)).action == DiscreteAction(classes=3)


def test_inferred_spaces_fit_any_environment_that_holds_them():
    spec = inferred_spec(read(observations=np.zeros((8, 16, 16, 3), np.uint8)))
    assert spec.action == ContinuousAction.between([-0.5], [1.25])
    assert spec.observations["obs"].image and spec.observations["obs"].dtype == "uint8"
    require_same_spaces(spec, spec_from_spaces(LINE, spaces.Box(-2, 2, (1,)), 1), [])
    with pytest.raises(ConfigError, match="The policy's actions are"):
        require_same_spaces(spec, spec_from_spaces(LINE, spaces.Box(-1, 1, (1,)), 1), [])


def test_actions_become_raw_in_every_part():
    action = spaces.Dict(gear=spaces.Discrete(3, start=-1), push=spaces.Box(0, 4, (1,)))
    parts = {"actions/gear": np.full(8, -1), "actions/push": np.full(8, 3.0), "actions": None}
    policy = policy_for(data := read(**parts), spec_from_spaces(LINE, action, 1))
    batch = next(Tape(fitted(data, policy.spec, policy.groups), policy, CPU, 0).once_through(1, 0))
    assert batch.action.flatten(0, 1).tolist() == [[0, 0.5]] * 6


def test_held_out_episodes_are_whole_and_apart():
    learned, held = (data := read()).split(0.1)
    assert len(held.starts) == 1 and sorted([*learned.starts, *held.starts]) == data.starts.tolist() == [0, 3, 6]
    assert [len(each.starts) for each in data.split(0.99)] == [1, 2]
    assert [len(each.starts) for each in data.split(0)] == [3, 0]


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize(
    ("actions", "space", "expected"),
    [
        # The policy answers 1, and the rows 0, 1, 2, 3, 4 and 6 count.
        (np.arange(8.0) / 2, spaces.Box(-4, 4, (1,)), {"held_out_error": (1 + 0.25 + 0 + 0.25 + 1 + 4) / 6}),
        (np.arange(8) % 2, spaces.Discrete(2), {"held_out_error": 4 / 6, "held_out_accuracy": 2 / 6}),
    ],
)
def test_the_held_out_error_is_that_of_the_deterministic_action(actions, space, expected, memory):
    policy = policy_for(data := read(actions=actions), spec_from_spaces(LINE, space, 1), memory=memory)
    held_out = HeldOut(fitted(data, policy.spec, policy.groups), policy, CPU)
    with torch.no_grad():
        policy.head.output.weight.zero_()
        policy.head.output.bias[-1] = 0.25
    assert held_out() == pytest.approx(expected)


@pytest.fixture
def minari_folder(monkeypatch, tmp_path):
    """Two episodes of two steps with Dict observations. The first terminates, and the second meets a time limit."""
    pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    (folder := tmp_path / "own/line-v0/data").mkdir(parents=True)
    storage = MinariStorage.new(folder, spaces.Dict(place=LINE, speed=LINE), spaces.Discrete(4))
    for first, ends in ((0, True), (10, False)):
        places = np.arange(first, first + 3, dtype=np.float32)[:, None]
        flags = {"terminations": [False, ends], "truncations": [False, not ends]}
        obs = {"place": places, "speed": -places}
        storage.update_episodes([EpisodeBuffer(observations=obs, actions=[0, 1], rewards=[1.0, 2.0], **flags)])
    return folder


def test_a_minari_dataset_brings_its_spaces(minari_folder):
    data = read_dataset("minari:own/line-v0")
    assert data.spec.action.classes == 4 and list(data.spec.observations) == ["place", "speed"]
    assert transitions(data) == [(0, 1, 0.5, 1), (1, 2, 0, None), (10, 1, 0.5, 11), (11, 2, 0.5, 12)]


def test_a_mistake_in_a_minari_dataset_is_named_with_its_episode(minari_folder):
    import h5py

    with h5py.File(minari_folder / "main_data.hdf5", "a") as file:
        file["episode_1/actions"][1] = 7
    data = read_dataset("minari:own/line-v0")
    with pytest.raises(ConfigError, match="'actions' has 7 in row 1 of episode 1"):
        fitted(data, data.spec, ["place"])
    with h5py.File(minari_folder / "main_data.hdf5", "a") as file:
        file["episode_0/rewards"].resize((10**13,))
    with pytest.raises(ConfigError, match="too large: it takes 80,000"):
        read_dataset("minari:own/line-v0")


def test_minari_makes_no_environment_and_downloads_nothing(minari_folder):
    metadata = json.loads((minari_folder / "metadata.json").read_text())
    del metadata["action_space"]
    (minari_folder / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(ConfigError, match="runs no code to find them"):
        read_dataset("minari:own/line-v0")
    with pytest.raises(ConfigError, match="hotlap downloads nothing"):
        read_dataset("minari:own/other-v0")
