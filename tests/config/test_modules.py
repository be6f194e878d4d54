"""Users' own encoders and algorithms."""

import json
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import TINY, TINY_ARGUMENTS, assert_same_state, read_metrics
from test_export import Noise, run_file
from torch import nn
from toys import Aim, box

import hotlap
from hotlap import ConfigError, RunError
from hotlap.config.overrides import read_yaml
from hotlap.deploy.exporting import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
OBS = np.random.default_rng(0).uniform(-1, 1, (5, 2)).astype(np.float32)


class Small(nn.Sequential):
    def __init__(self, shape, width=6):
        super().__init__(nn.Linear(shape[0], width), nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Tanh())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 6)

    def forward(self, values):
        if values.sum() > 0:
            return self.layer(values)
        return self.layer(-values)


class Attending(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.embed, self.goal = nn.Linear(shapes["others"][1], 8), nn.Linear(shapes["goal"][0], 8)

    def forward(self, groups):
        others = self.embed(groups["others"])
        return ((others @ self.goal(groups["goal"])[..., None]).softmax(1) * others).sum(1)


class Pulled(hotlap.PPO):
    class Config(hotlap.PPOConfig):
        pull: float = 0.0
        towards: tuple[float, ...] = (0.5, 0.5)

    def loss(self, rows):
        loss, metrics = super().loss(rows)
        distance = (rows.parameters - rows.parameters.new_tensor(self.config.towards)).square().sum(-1)
        return loss + self.config.pull * distance, metrics | {"distance": distance}


class Idle:
    """An algorithm that owes nothing to PPO."""

    def __init__(self, policy, config, accel, seed):
        self.policy, self.rows = policy, 0

    def observe(self, batch):
        self.rows += int(batch.valid.sum())

    def update(self, progress):
        return {"rows": self.rows}

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def train(encoder, target=Aim, **settings):
    return hotlap.train(target, **TINY | {"model.encoder": encoder, "steps": 64} | settings)


def test_a_class_and_its_name_train_alike_and_resume_exactly():
    whole = train(Small, steps=128)
    untrained = train(Small, **{"algo.lr": 0})
    key = "encoders.0.module.0.weight"
    assert (whole.state_dict()[key] - untrained.state_dict()[key]).abs().max() > 1e-3
    train("test_modules:Small", out="run")
    assert_same_state(hotlap.resume("run", steps=96, quiet=True), train(Small, steps=96))
    assert_same_state(hotlap.resume("run", Aim, steps=128, modules=Small, quiet=True), whole)
    for modules in (Small, "test_modules:Small", [Small], {"encoder": Small}, Small((2,))):
        assert_same_state(hotlap.load("run", modules=modules), whole)
    assert hotlap.evaluate("run", episodes=2) == hotlap.evaluate("run", Aim, episodes=2, modules=Small)


def test_an_instance_keeps_its_weights_and_frozen_layers_and_is_left_alone():
    mine = nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.LazyLinear(3))
    mine(torch.zeros(1, 2))
    before = {name: values.clone() for name, values in mine.state_dict().items()}
    typed = hotlap.ModelConfig(hidden=[16], encoder=mine)
    trained = hotlap.train(Aim, **TINY | {"model": typed}, steps=64, out="run").state_dict()
    torch.testing.assert_close(mine.state_dict(), before, rtol=0, atol=0)
    assert trained["encoders.0.module.0.weight"].equal(before["0.weight"]) and mine.training
    assert 0 < (trained["encoders.0.module.1.weight"] - before["1.weight"]).abs().max() < 0.05
    with pytest.raises(ConfigError, match="Pass it again"):
        hotlap.resume("run", steps=96)
    assert_same_state(hotlap.resume("run", steps=96, modules=mine, quiet=True), train(mine, steps=96))


def test_dropout_and_batch_statistics_stay_off():
    agent = train(Small, **{"algo.lr": 0})
    assert [line["kl"] for line in read_metrics(agent.folder)] == pytest.approx([0, 0], abs=1e-9)
    assert agent.state_dict()["encoders.0.module.1.num_batches_tracked"] == 0


def test_an_encoder_may_change_its_input_in_place():
    first, second = (train(nn.LeakyReLU(0.5, inplace), **{"model.normalize_obs": False}) for inplace in (False, True))
    assert_same_state(first, second)


def test_loading_imports_nothing_that_the_folder_names(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_parts.py").write_text("from test_modules import Aim, Pulled, Small\n")
    own = ["model.encoder=my_parts:Small", "algo=my_parts:Pulled", "algo.pull=2"]
    assert command("train", "my_parts:Aim", *TINY_ARGUMENTS, *own, "steps=32", "out=run").returncode == 0
    del sys.modules["my_parts"]

    for call in (hotlap.load, hotlap.export, lambda run: hotlap.evaluate(run, Aim)):
        with pytest.raises(ConfigError, match=r"its own encoder, my_parts:Small.*Pass it again"):
            call("run")
    with pytest.raises(ConfigError, match="its own algorithm, my_parts:Pulled"):
        hotlap.resume("run", Aim, steps=64, modules=Small)
    refused = command("export", "run")
    assert refused.returncode == 2 and "model.encoder=my_parts:Small" in refused.stderr
    hotlap.resume("run", Aim, steps=64, modules=[Small, Pulled], quiet=True)
    hotlap.evaluate(hotlap.load("run", modules=Small), Aim, episodes=1)
    assert command("export", "run", "model.encoder=test_modules:Small", "--format", "torchscript").returncode == 0
    assert "my_parts" not in sys.modules

    assert json.loads(command("eval", "run", "--json", "--episodes", "2").stdout)["length_mean"] == 5
    assert command("resume", "run", "steps=96").returncode == 0
    assert command("train", "run/config.yaml", "out=again").returncode == 0
    assert_same_state(*(hotlap.load(run, modules=Small) for run in ("run", "again")))
    del sys.modules["my_parts"]


@pytest.mark.parametrize("format", FORMATS)
def test_an_encoder_of_several_groups_exports(format):
    seen = spaces.Dict(others=box(3, 2), goal=spaces.Discrete(4))
    agent = train(Attending, lambda: Noise(seen, box(2)), **{"algo.lr": 0.02})
    path, rng = hotlap.export(agent.folder, format, modules=Attending), np.random.default_rng(0)
    for rows in (1, 7):
        obs = {"others": rng.standard_normal((rows, 3, 2), np.float32), "goal": rng.integers(4, size=rows)}
        np.testing.assert_allclose(run_file(path, **obs), agent.act(obs), atol=1e-5)


@pytest.mark.usefixtures("fallback_allowed")
def test_an_untraceable_encoder_runs_eagerly_and_exports_only_as_torchscript(caplog):
    agent = train(Branching, compile="default", **{"algo.lr": 0.02})
    (warning,) = (record.getMessage() for record in caplog.records if record.name.startswith("hotlap"))
    assert "continues eagerly" in warning
    assert_same_state(agent, train(Branching, compile="off", **{"algo.lr": 0.02}))
    for format in ("onnx", "pt2"):
        with pytest.raises(RunError, match=f"Branching can't be exported as {format}.*torch.where"):
            hotlap.export(agent.folder, format, modules=Branching)
    path = hotlap.export(agent.folder, "torchscript", modules=Branching)
    for obs in (np.abs(OBS), -np.abs(OBS)):
        np.testing.assert_allclose(run_file(path, obs=obs), agent.act(obs), atol=1e-5)


@pytest.mark.traced
def test_an_own_encoder_and_loss_compile(caplog):
    settings = {"algo.name": Pulled, "algo.pull": 1.0, "algo.lr": 0.01}
    compiled, eager = (train(Small, compile=mode, **settings) for mode in ("default", "off"))
    assert "eagerly" not in caplog.text and read_metrics(compiled.folder)[-1]["compile_seconds"] > 0
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-3)


def test_an_own_loss_has_its_settings_and_metrics():
    plain = train(None, **{"algo.name": hotlap.PPO})
    assert read_yaml(plain.folder / "config.yaml")["algo"]["name"] == "ppo"
    assert_same_state(train(None, **{"algo.name": Pulled}), plain)
    typed = Pulled.Config(name=Pulled, **TINY["algo"], lr=0.02, pull=50, towards=(-0.8, 0.6))
    train(None, algo=typed, steps=320, out="run")
    assert read_yaml(Path("run/config.yaml"))["algo"]["towards"] == [-0.8, 0.6]
    agent = hotlap.resume("run", steps=640, quiet=True)
    assert_same_state(agent, train(None, algo=typed, steps=640))
    assert read_metrics("run")[-1]["distance"] < 0.01
    np.testing.assert_allclose(hotlap.load("run").act(OBS), [[0.1, 15]] * 5, rtol=0.2, atol=0.1)


def test_an_algorithm_need_not_be_a_ppo():
    train(None, algo=Idle, out="run", steps=256)
    hotlap.resume("run", steps=512, quiet=True)
    assert [(line["rows"], line["updates"]) for line in read_metrics("run")] == [(256, 1), (512, 2)]


class Precise(nn.Module):
    def forward(self, values):
        return values.double()


class Labelled(nn.Identity):
    def __init__(self, label="mine"):
        super().__init__()
        self.label = label

    def get_extra_state(self):
        return self.label


class Silent(hotlap.PPO):
    def update(self, progress):
        super().update(progress)


class Averaged(hotlap.PPO):
    def loss(self, rows):
        return super().loss(rows)[0].mean(), {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.encoder": "Small"}, "package.module:Class"),
        ({"model.encoder": "test_modules:Smal"}, "Did you mean 'Small'"),
        ({"model.encoder": nn.Linear(3, 4)}, r"shapes \{'obs': \('n', 2\)\}.*raised RuntimeError"),
        ({"model.encoder": nn.Flatten(0)}, r"returned \(4,\)"),
        ({"model.encoder": nn.LSTM(2, 4)}, "returned tuple"),
        ({"model.encoder": nn.Linear}, r"made with the shape of its input, \(2,\)"),
        ({"model.encoder": lambda: 3}, "must be an nn.Module"),
        ({"model.encoder": dict}, "not a dict"),
        ({"model.encoder": Precise}, "float32 features, not torch.float64"),
        ({"model.encoder": Labelled}, "'_extra_state' is not one"),
        ({"model.encoder": Labelled(threading.Lock())}, "can't be copied"),
        ({"algo": Small}, "not an algorithm"),
        ({"algo": Pulled, "algo.pul": 1}, "Did you mean 'algo.pull'"),
        ({"algo": Pulled, "algo.pull": "hard"}, "'algo.pull'"),
        ({"algo": Pulled, "algo.gamma": 2}, "'algo.gamma'"),
        ({"algo": Pulled.Config(pull=1)}, "algo.pull"),
        ({"callback": 3}, "`callback` is a function"),
        ({"callback": lambda: None}, "of one argument"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(Aim, steps=1, **settings)
    assert not list(tmp_path.iterdir())


def test_mistakes_that_show_later_are_named():
    with pytest.raises(ConfigError, match="one value per row"):
        train(None, algo=Averaged)
    with pytest.raises(ConfigError, match="dict of single numbers, not None"):
        train(None, algo=Silent)
    train(Small, out="run")
    for modules, message in [
        (lambda shape: Small(shape, 7), "don't fit this encoder.*size mismatch"),
        ({"encodr": Small}, "Did you mean 'encoder'"),
        ([Small, Branching], "two items that could be the encoder"),
        (3, "not 3"),
    ]:
        with pytest.raises(ConfigError, match=message):
            hotlap.load("run", modules=modules)


def test_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {"__name__": "__main__"})
    assert Path("runs/encoded/policy.onnx").exists() and read_metrics("runs/gentle")[-1]["effort"] > 0
