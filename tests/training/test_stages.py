"""Runs of several stages: a teacher that sees a secret, and then a student that doesn't."""

import itertools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_state, read_metrics, slow
from torch import nn
from toys import box

import hotlap
from hotlap import ConfigError
from hotlap.config import targets
from hotlap.config.configuring import configure
from hotlap.config.overrides import dump_yaml, merge, read_yaml
from hotlap.envs.adapters.adapt import adapt
from hotlap.settings import Settings
from hotlap.store.folder import RunFolder
from hotlap.training.loop import Loop


class Riddle(gym.Env):
    """Pays for naming the sign of a secret number. The hint is that number times `clarity`."""

    observation_space, action_space = gym.spaces.Dict(hint=box(1), secret=box(1)), gym.spaces.Discrete(2)

    def __init__(self, clarity=-2.0, token=""):
        self.clarity = clarity

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"hint": self.clarity * self.secret, "secret": self.secret}, {}

    def step(self, action):
        obs = {"hint": self.clarity * self.secret, "secret": self.secret}
        return obs, float(action == (self.secret[0] > 0)), True, False, {}

    def state_dict(self):
        return {"rng": self.np_random.bit_generator.state, "secret": self.secret}

    def load_state_dict(self, state):
        self.np_random.bit_generator.state, self.secret = state["rng"], state["secret"]


class RiddleConfig(Settings):
    clarity: float = -2.0


class Wide(nn.Linear):
    def __init__(self, shape):
        super().__init__(shape[0], 4)


class Patient(hotlap.PPO):
    class Config(hotlap.PPOConfig):
        patience: int = 1


LEARNING = {"horizon": 8, "epochs": 2, "minibatches": 2, "lr": 0.03}
COMMON = {"num_envs": 4, "steps": 64, "compile": "off", "threads": 1, "model": {"hidden": [8]}}
TEACHER = {"name": "teacher", "algo": LEARNING, "model.actor_groups": ["secret"]}
STUDENT = {"name": "student", "algo": LEARNING | {"name": "bc", "teacher": "previous"}, "model.actor_groups": ["hint"]}
POLISH = {"name": "polish", "algo": LEARNING | {"anchor": 0.1}, "init": "previous"}


@pytest.fixture(autouse=True)
def recipe(monkeypatch):
    riddle = hotlap.Recipe(
        description="",
        make_env=lambda config, copies: adapt(lambda: Riddle(config.clarity), copies),
        env_config=RiddleConfig,
        settings=COMMON | {"stages": [TEACHER, STUDENT]},
    )
    monkeypatch.setattr(targets, "load_recipe", lambda name: riddle)


def train(*stages, **settings):
    return hotlap.train(Riddle, **COMMON | settings, stages=stages, quiet=True)


def stop_at(rollout, monkeypatch):
    """Interrupt the run as it is about to collect that rollout, counted over all stages."""
    collect, calls = Loop._collect, itertools.count()

    def interrupted(self, *arguments):
        if next(calls) == rollout:
            raise KeyboardInterrupt
        return collect(self, *arguments)

    monkeypatch.setattr(Loop, "_collect", interrupted)


def test_a_recipes_student_learns_from_the_stage_before_and_is_what_the_run_gives(command):
    hotlap.train("riddle", steps=320, earlier={"teacher": {"steps": 640}}, out="run", quiet=True)
    assert [read_metrics(run)[-1]["step"] for run in ("run/stages/teacher", "run")] == [640, 320]
    hint = np.float32([[-1], [1]])
    assert hotlap.load("run").act({"hint": hint}).tolist() == [1, 0]
    assert hotlap.load("run/stages/teacher").act({"secret": hint}).tolist() == [0, 1]
    for run, stage in (("run", "student"), ("run/stages/teacher", "teacher")):
        assert json.loads(command("eval", run, "--json").stdout)["return_mean"] > 0.9
        manifest = json.loads(max(Path(run, "checkpoints").glob("*/checkpoint.json")).read_text())
        assert manifest["training"]["progress"]["stage"] == stage
    assert RunFolder(Path("run")).owns(Path("run/stages/teacher/run.json"))


@pytest.mark.slow
def test_the_student_exports_without_the_secret():
    agent = hotlap.train("riddle", quiet=True)
    hint = np.linspace(-2, 2, 9, dtype=np.float32)[:, None]
    exported = torch.export.load(hotlap.export(agent.folder, "pt2")).module()
    np.testing.assert_array_equal(np.ravel(exported(torch.from_numpy(hint))), agent.act({"hint": hint}))


@pytest.mark.parametrize("rollout", [slow(0), slow(1), 2, slow(3), slow(4), slow(5)])
def test_a_run_resumes_exactly_in_and_between_its_stages(rollout, monkeypatch):
    whole = train(TEACHER, STUDENT, POLISH)
    stop_at(rollout, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(TEACHER, STUDENT, POLISH, checkpoint_seconds=0, out="run")
    shutil.move("run", "moved")
    assert_same_state(hotlap.resume("moved", quiet=True), whole)
    assert [line["step"] for line in read_metrics("moved/stages/student")] == [32, 64]


def test_a_student_is_extended_and_repeated_exactly():
    student = merge(STUDENT, {"algo": {"schedule": "constant"}})
    whole = train(TEACHER, student | {"steps": 96})
    train(TEACHER, student, out="run")
    assert_same_state(hotlap.resume("run", steps=96, quiet=True), whole)
    shutil.copy("run/config.yaml", "copy.yaml")
    for file in ("run/config.yaml", "copy.yaml"):
        assert_same_state(hotlap.train(file, quiet=True), whole)


def test_overrides_address_the_last_stage_but_the_task_and_the_machine_are_shared():
    config = configure("riddle", {"steps": 7, "algo.lr": 0.5, "env.clarity": 3, "threads": 2, "seed": 9})[0]
    teacher = config.earlier_stages()["teacher"]
    assert (config.stage, config.steps, config.algo.lr, config.env) == ("student", 7, 0.5, {"clarity": 3})
    assert (teacher.steps, teacher.algo.lr, teacher.env, teacher.threads, teacher.seed) == (64, 0.03, config.env, 2, 9)


def test_a_yaml_file_lists_stages_and_each_keeps_the_env_settings_that_it_gives():
    stages = [TEACHER | {"env.clarity": 0}, STUDENT | {"env.token": "a"}]
    Path("a.yaml").write_text(dump_yaml(COMMON | {"target": f"{__name__}:Riddle", "stages": stages}))
    config = configure("a.yaml", {"env.clarity": 5, "steps": 7})[0]
    teacher = config.earlier_stages()["teacher"]
    assert (config.env, config.steps) == ({"clarity": 5, "token": "a"}, 7)
    assert (teacher.env, teacher.steps) == ({"clarity": 0}, 64)


def test_a_recipes_stage_is_left_out_when_nothing_uses_it():
    assert configure("riddle", {"algo": "ppo"})[0].earlier == {}
    assert configure("riddle", {"algo.teacher": "elsewhere"})[0].earlier == {}


def test_imitation_may_have_the_stage_before_as_its_teacher():
    imitate = {"steps": 32, "algo": LEARNING | {"teacher": "previous"}}
    run = train(TEACHER, {"name": "last", "algo": LEARNING, "model.actor_groups": ["hint"], "imitate": imitate}).folder
    assert [read_metrics(run / each)[-1]["step"] for each in ("stages/teacher", "imitation", ".")] == [64, 32, 64]


@pytest.mark.parametrize(
    ("stages", "settings", "message"),
    [
        ([TEACHER, STUDENT | {"name": "teacher"}], {}, "'teacher' is taken"),
        ([TEACHER | {"name": "../up"}, STUDENT], {}, "Stage 1 needs a `name`"),
        ([TEACHER | {"learners": 2}, STUDENT], {}, "'learners' is a setting of the whole run"),
        ([TEACHER, STUDENT | {"algo": "ppo"}], {}, "The stage 'teacher' has no effect"),
        ([TEACHER | {"algo.target_kl": 0.5}, STUDENT], {}, "In stage 'teacher': algo.target_kl has no effect"),
        ([TEACHER, STUDENT | {"model.critic_groups": ["hint"]}], {}, "In stage 'student': The teacher reads 'secret'"),
        ([TEACHER, POLISH | {"model.hidden": [3]}], {}, "In stage 'polish': init: that run's network differs"),
        ([TEACHER, STUDENT], {"earlier.teachr.steps": 1}, "Did you mean 'teacher'"),
        ([], {}, "`stages` is a list"),
    ],
)
def test_a_mistake_in_any_stage_is_named_before_anything_is_trained(stages, settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(*stages, **settings)
    assert not list(tmp_path.iterdir())


def test_a_strangers_stages_use_only_the_code_that_the_call_names(command, monkeypatch):
    teacher = merge(TEACHER, {"algo": {"name": Patient, "patience": 2}, "model.encoder": Wide, "env.token": "abc"})
    whole = train(teacher, STUDENT)
    stop_at(1, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(teacher, STUDENT, checkpoint_seconds=0, out="run")
    shutil.copytree("run", "mine")
    assert_same_state(hotlap.resume("mine", quiet=True), whole)

    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | {"id": "other"}))
    refused = command("resume", "run")
    words = [f"target={__name__}:Riddle", 'earlier.teacher.env.token="abc"']
    words += [f"earlier.teacher.model.encoder={__name__}:Wide", f"earlier.teacher.algo.name={__name__}:Patient"]
    assert refused.returncode == 2 and all(word in refused.stderr for word in words)
    assert command("resume", "run", *words).returncode == 0
    assert_same_state(hotlap.load("run"), whole)
    assert command("resume", "run", "steps=96").returncode == 0


def test_a_stage_that_needs_another_is_resumed_only_with_its_run():
    run = train(TEACHER, STUDENT, POLISH).folder
    with pytest.raises(ConfigError, match="resume the whole run"):
        hotlap.resume(run / "stages/student", steps=96)
    saved = read_yaml(run / "config.yaml")
    (run / "config.yaml").write_text(dump_yaml(saved | {"earlier": {"../checkpoints": saved["earlier"]["teacher"]}}))
    with pytest.raises(ConfigError, match="earlier"):
        hotlap.resume(run, steps=96)


def test_a_report_hides_an_earlier_stages_secrets():
    runs = [train(TEACHER | {"env.token": token}, STUDENT).folder for token in ("walnut", "quince")]
    assert "walnut" not in Path(hotlap.report(runs)).read_text()


@pytest.mark.slow
def test_stages_go_with_learners_and_workers_and_can_be_profiled():
    assert read_metrics(train(TEACHER, STUDENT, learners=2, workers=2).folder)[-1]["imitation_loss"] > 0
    assert hotlap.profile("riddle", seconds=0.01).steps > 0
