"""`branch=RUN[:STEP]`. Most tests compare the new run's checkpoint of step 0 with the one that it started from."""

import json
import math
import runpy
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import yaml
from helpers import TINY, assert_same_state, read_metrics, slow, tiny
from toys import Aim, Constant, Counter, Echo, Scripted

import hotlap
from hotlap.store.checkpoints import Checkpoints

RUNS = Path(__file__).parents[1] / "runs"
RECORDER = runpy.run_path(str(RUNS / "record.py"))
EVERY = {"checkpoint_seconds": 0, "keep_checkpoints": "all"}


class Penalized(hotlap.PPO):
    """It has a setting in a tensor, a PyTorch optimiser and a counter."""

    class Config(hotlap.PPOConfig):
        epochs: int = 3
        penalty: float = 0.5

    def __init__(self, policy, config, accel, seed):
        super().__init__(policy, config, accel, seed)
        self.penalty, self.iterations = torch.tensor(config.penalty), 0
        self.extra = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.extra.parameters(), config.lr)

    def update(self, progress):
        self.iterations += 1
        self.extra(torch.ones(1)).backward()
        self.optimizer.step()
        own = {"penalty": self.penalty, "iterations": self.iterations, "rate": self.optimizer.param_groups[0]["lr"]}
        return super().update(progress) | own


def saved(run, which="last"):
    return Checkpoints(Path(run, "checkpoints")).load(which, for_training=True)


def parts(run, which="last"):
    return saved(run, which).training["algorithm"]["parts"]


def transitions(run, which="last"):
    """The observation, action, reward, discount and next observation of every transition that can be drawn."""
    replay, rings = parts(run, which)["replay"], {}
    for ring in ("observations", "transitions"):
        rings[ring] = {}
        for end, read in replay[ring]["blocks"].readers.items():
            columns = [column.tolist() for _, column in sorted(read().items())]
            rings[ring] |= dict(enumerate(zip(*columns, strict=True), int(end) - len(columns[0])))
    rows, seen = sorted(rings["transitions"].items()), rings["observations"]
    return [(seen[a], action, *sums, seen[b]) for number, (action, (a, b), sums) in rows if number >= replay["first"]]


def settings_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def contents(run):
    return {path: (path.read_bytes(), path.stat().st_nlink) for path in Path(run).rglob("*") if path.is_file()}


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def branch(old, target=Aim, out="new", **settings):
    return hotlap.train(target, branch=old, out=out, **{"steps": 32, "quiet": True} | EVERY | settings)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Trains each kind of old run when it is first asked for. SAC's buffer has wrapped around."""
    folder = tmp_path_factory.mktemp("old")
    kinds = {
        "ppo": (Aim, tiny("ppo", schedule="adaptive", gamma=0.9) | {"steps": 96, "seed": 3}),
        "sac": (Aim, tiny("sac", buffer_size=100, normalize_reward=True, updates_per_step=0.25) | {"steps": 128}),
        "dqn": (Counter, tiny("dqn", epsilon_steps=64) | {"steps": 96}),
        "own": (Aim, tiny("ppo") | {"algo": TINY["algo"] | {"name": Penalized}, "steps": 64}),
    }

    def trained(kind):
        if not (folder / kind).exists():
            hotlap.train(kinds[kind][0], out=folder / kind, **kinds[kind][1] | EVERY)
        return folder / kind

    return trained


def test_ppo_keeps_its_weights_moments_rate_and_settings_and_the_old_run_is_untouched(old, caplog):
    before = contents(run := old("ppo"))
    branch(f"{run}:64", num_envs=6)
    assert_equal(saved("new", 0).weights, saved(run, 64).weights)
    optimizer = parts(run, 64)["_gradient_step"]["optimizer"]
    assert_equal(parts("new", 0)["_gradient_step"]["optimizer"], optimizer)
    assert optimizer["mean"]["actor.0.weight"].any() and optimizer["lr"] != pytest.approx(1e-3)
    new, origin = settings_of("new"), settings_of(run)
    assert [new[key] for key in ("algo", "model", "seed")] == [origin[key] for key in ("algo", "model", "seed")]
    assert new["branch"] == f"{run}:64" and [line["step"] for line in read_metrics("new")] == [48]
    assert contents(run) == before and not caplog.text


@pytest.mark.parametrize(("algo", "rate"), [({"lr": 0.004}, 0.004), ({"schedule": "constant"}, 1e-3)])
def test_an_adapted_rate_gives_way_to_a_changed_setting(old, algo, rate):
    branch(old("ppo"), algo=algo)
    assert parts("new", 0)["_gradient_step"]["optimizer"]["lr"] == pytest.approx(rate)


def test_sac_keeps_its_replay_targets_temperature_and_reward_scale(old, caplog, capsys):
    branch(run := old("sac"), quiet=False, num_envs=2, algo={"buffer_size": 500, "updates_per_step": 0.5})
    ours, theirs = parts("new", 0), parts(run)
    for name in ("target", "log_alpha", "critic_step", "actor_step", "alpha_optimizer"):
        assert_equal(ours[name], theirs[name])
    assert_equal(saved("new", 0).weights, saved(run).weights)
    assert ours["_rewards"]["largest_return"] == theirs["_rewards"]["largest_return"] > 0
    assert transitions("new", 0) == transitions(run) and (count := len(transitions(run))) > 50
    # There is no second warm-up, and only the new steps earn updates: 8 steps of all slots at 0.5 in each iteration.
    assert [line["updates"] - read_metrics(run)[-1]["updates"] for line in read_metrics("new")] == [4, 8]
    assert read_metrics("new")[-1]["replay_rows"] == count + 32
    said = capsys.readouterr().err
    assert said.count(f"the replay buffer's {count} transitions") == 1 and "the temperature" in said and not caplog.text


def test_a_smaller_buffer_keeps_the_newest_transitions(old, caplog):
    branch(run := old("sac"), algo={"buffer_size": 72})
    kept, every = transitions("new", 0), transitions(run)
    assert 30 < len(kept) < len(every) and kept == every[-len(kept) :]
    assert f"the {len(every) - len(kept)} oldest transitions" in caplog.text


def test_single_rewards_are_discounted_anew_and_a_changed_temperature_is_taken(old):
    branch(run := old("sac"), algo={"gamma": 0.5, "initial_alpha": 0.25})
    assert transitions("new", 0) == [(*row[:3], 0.5, row[4]) for row in transitions(run)]
    assert parts("new", 0)["log_alpha"] == pytest.approx(math.log(0.25))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algo": {"gamma": 0.5}}, "summed with algo.gamma=0.99"),
        ({"algo": {"n_step": 1}}, "another number of steps"),
        ({"env": {"length": 3}}, "env.length has changed"),
        ({"target": Constant}, "the target has changed"),
        ({"keep_replay": False}, "keep_replay is off"),
    ],
)
def test_replay_that_would_be_wrong_is_dropped_with_one_warning(old, settings, reason, caplog):
    branch(run := old("dqn"), **{"target": Counter} | settings)
    assert transitions("new", 0) == [] and len(caplog.records) == 1 and reason in caplog.text
    assert_equal(parts("new", 0)["critic_step"], parts(run)["critic_step"])


def test_replay_can_be_kept_for_a_changed_environment(old):
    branch(run := old("dqn"), Counter, env={"length": 3}, keep_replay=True)
    assert transitions("new", 0) == transitions(run) != []


@pytest.mark.parametrize(
    ("algo", "epsilons"),
    [({}, [0.04, 0.04]), ({"epsilon_start": 0.68}, [0.68, 0.36]), ({"warmup_steps": 16}, [1, 0.04])],
)
def test_exploration_goes_on_unless_its_settings_change(old, algo, epsilons):
    branch(old("dqn"), Counter, algo=algo)
    assert [float(saved("new", step).weights["head.epsilon"]) for step in (0, 32)] == pytest.approx(epsilons)


@pytest.mark.parametrize("kind", [slow("ppo"), "sac"])
def test_it_repeats_and_resumes_without_the_old_run_and_seeds_differ(old, kind):
    shutil.copytree(old(kind), "a:b")
    changes = {"algo": {"lr": 0.002, "gamma": 0.8}, "num_envs": 2, "steps": 48, "keep_checkpoints": 1}
    whole, other = branch("a:b", **changes), branch("a:b:last", out="other", seed=9, **changes)
    branch("a:b", out="cut", callback=lambda metrics: False, **changes)
    assert_same_state(hotlap.train(shutil.copy("new/config.yaml", "copy.yaml"), out="copied", quiet=True), whole)
    shutil.rmtree("a:b")
    assert_same_state(hotlap.train("new/config.yaml", out="again", quiet=True), whole)
    assert_same_state(hotlap.resume("cut", quiet=True), whole)
    assert settings_of("again") == settings_of("new")
    assert not torch.equal(other.state_dict()["actor.0.weight"], whole.state_dict()["actor.0.weight"])


def test_the_checkpoint_may_be_removed_while_the_branch_is_built(old):
    shutil.copytree(old("sac"), "training")

    def make_env():
        shutil.rmtree("training/checkpoints", ignore_errors=True)
        return Aim()

    branch("training", make_env, keep_replay=True)
    assert transitions("new", 0) == transitions(old("sac"))


def test_a_checkpoint_without_its_replay_gives_all_else(old, caplog):
    shutil.copytree(old("sac"), "pruned")
    for file in Path("pruned").glob("checkpoints/*/*replay*"):
        file.unlink()
    branch("pruned:best")
    assert_equal(saved("new", 0).weights, hotlap.load("pruned", checkpoint="best").state_dict())
    assert len(caplog.records) == 1 and "could not keep the replay buffer" in caplog.text


def test_another_critic_starts_anew_and_so_do_its_targets(old, caplog):
    branch(run := old("sac"), model={"critic_hidden": [8]})
    weights = saved("new", 0).weights
    assert_equal(weights["actor.0.weight"], saved(run).weights["actor.0.weight"])
    assert_equal(parts("new", 0)["target"], {name: weights[f"twins.{name}"] for name in parts(run)["target"]})
    assert transitions("new", 0) == transitions(run)
    assert all(lost in caplog.text for lost in ("the critic,", "optimiser's state", "target networks"))


def test_another_algorithm_gets_the_weights(old, caplog):
    branch(run := old("dqn"), Counter, algo={"name": "ppo", "horizon": 2})
    obs = torch.arange(3.0)[:, None]
    assert (hotlap.load("new", checkpoint=0).act(obs) == hotlap.load(run).act(obs)).all()
    assert settings_of("new")["algo"]["lr"] == 1e-3 and "the replay buffer, as this run has no place" in caplog.text


def test_rewards_that_are_no_longer_normalised_lose_their_scale(old, caplog):
    branch(run := old("ppo"), algo={"normalize_reward": False})
    assert saved("new").weights["return_scale.unit"] == 1 != saved(run).weights["return_scale.unit"]
    assert "algo.normalize_reward has changed" in caplog.text


def test_actions_take_the_scale_that_the_new_environment_declares(caplog):
    def scaled(scale):
        action = hotlap.ContinuousAction(shape=(1,), low=(-9,), high=(9,), offset=(0,), scale=(scale,))
        return lambda: Scripted(action=action)

    before = hotlap.train(scaled(1), out="run", steps=32, **TINY)
    branch("run", scaled(2))
    obs = {"seen": torch.ones(1, 3), "secret": torch.ones(1, 2)}
    assert hotlap.load("new", checkpoint=0).act(obs) == 2 * before.act(obs) != 0
    assert "the offset and scale of actions" in caplog.text


@pytest.mark.slow
def test_memory_and_an_anchor_carry_over_to_other_slots():
    hotlap.train(Aim, out="first", steps=32, **TINY | {"model": {"hidden": [4], "memory": "gru", "memory_size": 4}})
    branch("first", out="anchored", algo={"anchor": 0.5})
    branch("anchored", num_envs=2)
    assert_equal(parts("new", 0)["_anchor"]["weights"], saved("first").weights)


def test_a_users_algorithm_keeps_its_state_and_takes_new_settings(old):
    branch(run := old("own"), algo={"penalty": 2.0, "lr": 0.01})
    line = read_metrics("new")[0]
    assert (line["penalty"], line["iterations"], line["rate"]) == (2.0, 3, 0.01)
    assert_equal(parts("new", 0)["optimizer"]["state"], parts(run)["optimizer"]["state"])
    assert settings_of("new")["algo"]["epochs"] == 2  # The old run's choice outranks the default of its class.


@pytest.mark.parametrize(
    "planted",
    [{"algo": {"name": "planted:Algo"}}, {"model": {"encoder": "planted:Net"}}, {"env": {"center": "planted:x"}}],
)
def test_nothing_that_only_a_strangers_run_names_is_used(old, planted, monkeypatch):
    shutil.copytree(old("ppo"), "theirs")
    Path("theirs/config.yaml").write_text(yaml.dump(settings_of("theirs") | planted))
    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(hotlap.ConfigError, match=r"(?s)no record that you trained theirs.*=planted:"):
        branch("theirs")
    assert not Path("imported").exists() and not Path("new").exists()


@pytest.mark.parametrize(
    ("suffix", "settings", "message"),
    [
        (":50", {}, "steps 0, 32, 64, 96"),
        (":first", {}, "a step such as 4096"),
        ("-absent", {}, "no run folder at"),
        ("", {"init": "elsewhere"}, "can't go with init"),
        ("", {"imitate": True}, "can't go with imitate"),
        ("", {"stages": [{"name": "only"}]}, "can't go with stages"),
        ("", {"model": {"hidden": [8]}}, "branch: that run's network differs"),
        ("", {"model": {"initial_std": 0.1}}, "initial_std has no effect"),
        ("", {"algo": "sac"}, "branch: a run of ppo, bc or iql can't start one of sac"),
        ("", {"keep_replay": True}, "keep_replay has no effect"),
        ("", {"target": Echo}, "The policy reads observation"),
    ],
)
def test_what_can_not_work_is_refused_by_name(old, suffix, settings, message):
    with pytest.raises(hotlap.ConfigError, match=message):
        branch(f"{old('ppo')}{suffix}", **settings)
    assert not Path("new").exists()


def test_a_batch_of_another_size_outranks_the_inherited_num_envs(old):
    branch(old("ppo"), lambda: gym.vector.SyncVectorEnv([Aim] * 3))
    assert settings_of("new")["num_envs"] == 3


def test_the_stages_of_a_file_make_way_and_a_student_keeps_its_teacher(command):
    stages = [{"name": "teacher"}, {"name": "student", "algo": {"name": "bc", "teacher": "previous"}}]
    hotlap.train(Aim, stages=stages, steps=32, out="staged", **TINY)
    result = command("train", "staged/config.yaml", "branch=staged", "out=new", "keep_checkpoints=all")
    assert result.returncode == 0 and "Branching from step 32" in result.stdout, result.stderr
    assert_equal(saved("new", 0).weights, saved("staged").weights)
    assert settings_of("new")["algo"]["teacher"] == str(Path("staged/stages/teacher").absolute())
    assert not Path("new/stages").exists()
    with pytest.raises(hotlap.ConfigError, match="has learned nothing at step 0"):
        branch("staged:0", out="untrained")
    shutil.rmtree("staged")
    hotlap.resume("new", steps=64, quiet=True)
    assert read_metrics("new")[-1]["step"] == 64


@pytest.mark.parametrize(
    ("kind", "settings"), [slow(k, {key: 2}) for k in ("ppo", "sac") for key in ("learners", "workers")]
)
def test_several_processes_start_from_the_same_state(old, kind, settings):
    branch(run := old(kind), steps=64, **settings)
    assert_equal(saved("new", 0).weights, saved(run).weights)
    update = {"ppo": "_gradient_step", "sac": "critic_step"}[kind]
    assert_equal(parts("new", 0)[update], parts(run)[update])
    assert kind == "ppo" or transitions("new", 0) == transitions(run)
    assert_same_state(hotlap.train("new/config.yaml", out="again", quiet=True), hotlap.load("new"))


QUICK = ("format-1-plain", "format-2-sac", "format-3-anchored", "format-3-own")


@pytest.mark.parametrize(
    "name", [path.name if path.name in QUICK else slow(path.name) for path in sorted(RUNS.glob("format-*/"))]
)
def test_runs_of_every_format_branch(name, caplog):
    kind, before = name.split("-")[2], contents(RUNS / name)
    algo = {"algo": RECORDER["CLASSES"][kind]} if kind in RECORDER["CLASSES"] else {}
    branch(RUNS / name, lambda: RECORDER["Panel"](RECORDER["KINDS"][kind]), steps=128, **algo)
    assert_equal(saved("new", 0).weights, saved(RUNS / name).weights)
    if "replay" in (state := saved("new", 0).training["algorithm"]).get("parts", {}) and "format-4" not in name:
        assert read_metrics("new")[0]["replay_rows"] > 200 and state["parts"]["critic_step"]["counts"][0] > 0
    assert json.loads(Path("new/run.json").read_text())["format"] == 4 and contents(RUNS / name) == before
    assert not caplog.text or "format-4" in name  # Those have a record of the recorder's own function.
