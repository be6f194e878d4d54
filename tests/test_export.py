import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TINY, finish, start
from toys import Aim, Echo, Scripted

import hotlap
from hotlap.run import exporting


def run_file(path, **inputs):
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(["action"], inputs)[0]
    module = torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
    return module(*map(torch.from_numpy, inputs.values())).detach().numpy()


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


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("format", exporting.FORMATS)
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
    if format == "onnx":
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
