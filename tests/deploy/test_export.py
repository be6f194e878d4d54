import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import TINY, finish, slow, start
from toys import Aim, Echo, Scripted, box

import hotlap
from hotlap.deploy import exporting

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
every_format = pytest.mark.parametrize("format", exporting.FORMATS)


class Noise(gym.Env):
    """Random observations and rewards in any spaces, with masks of `mask_width` entries if that is given."""

    def __init__(self, observations, actions, mask_width=0):
        self.observation_space, self.action_space, self.mask_width = copy.deepcopy(observations), actions, mask_width

    def _info(self):
        return {"action_mask": random_masks(self.np_random, 1, self.mask_width)[0]} if self.mask_width else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), self._info()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, ending = self.np_random.normal(), self.np_random.integers(8)
        return self.observation_space.sample(), reward, ending == 0, ending == 1, self._info()


def random_masks(rng, rows, width):
    masks = rng.random((rows, width)) < 0.3
    masks[np.arange(rows), rng.integers(width, size=rows)] = True
    return masks


def open_export(path):
    """A function from named inputs to named outputs, and the file's metadata."""
    files = {"hotlap.json": ""}
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_outputs()]
        about = json.loads(session.get_modelmeta().custom_metadata_map["hotlap"])
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)), about
    if path.suffix == ".pt":
        module = torch.jit.load(path, _extra_files=files)
    else:
        module = torch.export.load(path, extra_files=files).module()
        module.validate_inputs = False  # PyTorch's check of the inputs refuses keywords
    about = json.loads(files["hotlap.json"])

    def run(inputs):
        outputs = module(**{each["argument"]: torch.tensor(inputs[each["name"]]) for each in about["inputs"][::-1]})
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        return {each["name"]: values.numpy() for each, values in zip(about["outputs"], outputs, strict=True)}

    return run, about


def run_file(path, **inputs):
    return open_export(path)[0](inputs)["action"]


def test_the_normaliser_and_the_action_scaling_travel_with_the_policy():
    agent = hotlap.train(Aim, **TINY, **{"algo.lr": 0.02}, env={"center": 1000}, steps=640, out="run")
    obs = (1000 + np.random.default_rng(0).uniform(-1, 1, (7, 2))).astype(np.float32)
    expected, before = agent.act(obs), {name: values.clone() for name, values in agent.state_dict().items()}
    assert np.ptp(expected, axis=0).min() > 0.01  # not saturated, or the comparison would be empty
    hotlap.evaluate(agent, episodes=5)
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)

    np.save("obs.npy", obs)
    program = "import hotlap, numpy as np; np.save('actions.npy', hotlap.load('run').act(np.load('obs.npy')))"
    subprocess.run([sys.executable, "-c", program], check=True)
    np.testing.assert_array_equal(np.load("actions.npy"), expected)

    result = finish(start("export", "run", "--output", "new folder/robot.onnx"))
    assert (result.returncode, result.stderr) == (0, "")
    (path,) = Path("new folder").iterdir()  # the weights are inside
    np.testing.assert_allclose(run_file(path, obs=obs), expected, atol=1e-4)
    assert onnx.load(path).ir_version == 8  # the oldest for opset 18, so that onnxruntime 1.14 reads it


@every_format
def test_every_format_takes_any_batch_size(format):
    discrete = hotlap.train(Echo, **TINY, **{"algo.lr": 0.02}, steps=640)
    grouped = hotlap.train(Scripted, **TINY, steps=64)
    paths = [hotlap.export(agent.folder, format) for agent in (discrete, grouped)]
    rng = np.random.default_rng(0)
    for rows in (1, 2, 100):
        shown = rng.integers(-1, 2, rows)
        np.testing.assert_array_equal(run_file(paths[0], obs=shown), shown)
        obs = {"seen": rng.standard_normal((rows, 3), np.float32), "secret": rng.standard_normal((rows, 2), np.float32)}
        np.testing.assert_allclose(run_file(paths[1], **obs), grouped.act(obs), atol=1e-5)
    if format != "torchscript":
        assert str(Path(hotlap.__file__).parent).encode() not in paths[0].read_bytes()


@pytest.mark.parametrize(("make_env", "mistake"), [(Aim, lambda action: action + 0.01), (Echo, lambda action: -action)])
def test_a_wrong_export_is_not_handed_over(make_env, mistake, monkeypatch):
    agent = hotlap.train(make_env, **TINY, steps=64, out="run")
    forward = exporting.Deployed.forward
    monkeypatch.setattr(exporting.Deployed, "forward", lambda self, *obs: mistake(forward(self, *obs)))
    Path("earlier.onnx").write_text("an earlier export")
    with pytest.raises(hotlap.RunError, match="differ from the policy's"):
        hotlap.export(agent.folder, output="earlier.onnx")
    assert Path("earlier.onnx").read_text() == "an earlier export"


@every_format
@pytest.mark.parametrize(("memory", "width"), [("lstm", 12), slow("gru", 6)])
def test_a_camera_with_memory_and_masks_acts_like_the_agent(format, memory, width):
    seen = spaces.Dict({"front camera": spaces.Box(0, 255, (10, 5, 3), np.uint8), "speed": box(2)})
    model = {"hidden": [16], "memory": memory, "memory_size": 6, "cnn": {"features": 8}}
    agent = hotlap.train(lambda: Noise(seen, spaces.Discrete(9, start=-4), 9), **TINY | {"model": model}, steps=64)
    run, about = open_export(hotlap.export(agent.folder, format))
    assert [(each["name"], each["argument"], each["dtype"], each["shape"]) for each in about["inputs"]] == [
        ("front camera", "front_camera", "uint8", [10, 5, 3]),
        ("speed", "speed", "float32", [2]),
        ("action_mask", "action_mask", "bool", [9]),
        ("recurrent_state", "recurrent_state", "float32", [width]),
    ]
    rng = np.random.default_rng(0)
    for rows in (1, 3):
        state = np.zeros((rows, width), np.float32)
        for step in range(12):
            obs = {
                "front camera": rng.integers(256, size=(rows, 10, 5, 3), dtype="B"),
                "speed": rng.random((rows, 2), "f"),
            }
            mask, first = random_masks(rng, rows, 9), (np.arange(rows) == 1) & (step == 5)
            state[first] = 0
            outputs = run(obs | {"action_mask": mask, "recurrent_state": state})
            state = outputs["next_recurrent_state"].copy()
            np.testing.assert_array_equal(outputs["action"], agent.act(obs, mask, first))
            np.testing.assert_allclose(state, agent._state[:, :width], atol=1e-5)
            assert mask[np.arange(rows), outputs["action"] + 4].all() and np.abs(state).max() > 0.01


@every_format
def test_a_mask_among_the_observations_covers_the_discrete_parts_of_a_mixed_action(format):
    class Masked(Noise):
        def reset(self, **options):
            return super().reset(**options)[0] | {"action_mask": np.int8([1, 0, 1])}, {}

        def step(self, action):
            obs, *rest = super().step(action)
            return obs | {"action_mask": np.int8([1, 1, 0])}, *rest

    seen = spaces.Dict(action_mask=spaces.MultiBinary(3), board=box(4))
    agent = hotlap.train(lambda: Masked(seen, spaces.Dict(gear=spaces.Discrete(3), push=box(2))), **TINY, steps=64)
    run, about = open_export(hotlap.export(agent.folder, format))
    obs = {"board": np.eye(3, 4, dtype="f"), "action_mask": np.eye(3, dtype=bool)}
    outputs = run(obs)
    assert about["action_layout"] == {"gear": "action/gear", "push": "action/push"}
    assert outputs["action/gear"].tolist() == [0, 1, 2]
    np.testing.assert_allclose(outputs["action/push"], agent.act(obs)["push"], atol=1e-5)


MISTAKES = {
    "forgets its state": lambda run, obs, state: run(obs, 0 * state),
    "returns the state that it was given": lambda run, obs, state: (run(obs, state)[0], state + 0),
    "drifts": lambda run, obs, state: (run(obs, state)[0], run(obs, state)[1] * 1.001),
    "mixes up rows": lambda run, obs, state: run(obs, state.flip(0)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_export_with_wrong_memory_is_not_handed_over(mistake, monkeypatch):
    agent = hotlap.train(Aim, **TINY, **{"model.memory": "gru"}, steps=32)
    forward = exporting.Deployed.forward
    wrong = lambda self, *inputs: MISTAKES[mistake](lambda *each: forward(self, *each), *inputs)  # noqa: E731
    monkeypatch.setattr(exporting.Deployed, "forward", wrong)
    with pytest.raises(hotlap.RunError, match="differ from the policy's"):
        hotlap.export(agent.folder, "torchscript")
    assert not list(agent.folder.rglob("policy.pt"))


def test_a_robot_carries_its_joints_gains_and_rate():
    agent = hotlap.train("go1-walk", **TINY, steps=1, compile="off", env={"history": 1})
    about = open_export(hotlap.export(agent.folder))[1]
    robot = about["deployment"]
    legs, links = ("FR", "FL", "RR", "RL"), ("hip", "thigh", "calf")
    assert robot["joints"] == [f"{leg}_{link}_joint" for leg in legs for link in links]
    assert (robot["control_hz"], robot["kp"], robot["kd"]) == (50, [50] * 12, [0.5] * 12)
    assert robot["home"] == [0, 0.9, -1.8] * 4 == pytest.approx(about["outputs"][0]["offset"])
    assert [(each["name"], each["shape"]) for each in about["inputs"]] == [("actor", [47])]
    spans = list(robot["observation_terms"]["actor"].values())
    assert [index for span in spans for index in range(*span)] == list(range(47))


@pytest.mark.slow
def test_the_manual_runs_each_format_without_hotlap():
    page = (Path(__file__).parents[2] / "docs/exports.md").read_text(encoding="utf-8")
    making, *using = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(making, {"__name__": "__main__"})
    program = "import json, sys; sys.modules['hotlap'] = None\nfor block in sys.argv[1:]: exec(block, {})"
    result = subprocess.run([sys.executable, "-c", program, *using], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    agent = hotlap.load("runs/pendulum")
    expected = [agent.act(np.float32([[1, 0, 0]])).item() for _ in range(3)]
    printed = [float(number) for number in re.findall(r"torque (\S+)", result.stdout)]
    assert printed == pytest.approx(expected * 3, abs=1e-5) and np.ptp(expected) > 1e-4
