"""A task that users compose: their own terms, and the actor's sensors."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_state, read_metrics
from numpy.testing import assert_allclose
from test_go1 import EXACT, home, walker

import hotlap
from hotlap import ConfigError, locomotion
from hotlap.accel.compiler import Compiler
from hotlap.config.configuring import configure
from hotlap.config.saved import read_config
from hotlap.config.targets import RecipeTarget
from hotlap.locomotion import GO1, WalkConfig, WalkEnv
from hotlap.store.folder import RunFolder

SMALL = TINY | {"steps": 32, "compile": "off"}


def knee_height(state, wanted=0.0):
    return (state.body_positions[:, state.robot.body_ids("*_calf"), 2] - wanted).mean(1)


def counter(state):
    return state.age


def old(state, steps):
    return state.age >= steps


def armature(state):
    return state.model["dof_armature"][:, 6:8]


def heavier_rotors(model, noise, most):
    return {"dof_armature": model["dof_armature"] * noise.uniform(1, low=1, high=most)}


def lift(state, noise):
    return torch.tensor([0, 0, 3.0, 0, 0, 0]).expand(len(state.age), 6)


def in_place(state):
    return state.joint_speeds.mul_(2).sum(1)


def random(state):
    return torch.rand(len(state.age))


def column(state):
    return state.age[:, None]


def array(state):
    return np.zeros(len(state.age))


def no_such_body(state):
    return state.robot.body_ids("FR_calv")


def no_such_field(model, noise):
    return {"body_mas": 1}


def one_mass(model, noise):
    return {"body_mass": model["body_mass"][0]}


OWN = {
    "rewards": {"knees": {"function": knee_height, "weight": 2, "wanted": 0.1}},
    "observations": {"count": {"function": counter}, "rotors": {"function": armature, "group": "privileged"}},
    "terminations": {"old": {"function": old, "steps": 6}},
    "randomize": {"rotors": {"function": heavier_rotors, "most": 3}},
}


def seen(env, step, name, group="actor"):
    return step.obs[group][:, env.layout[group][name]]


def test_own_terms_of_each_kind_take_effect():
    env = walker(**OWN)
    steps = [env.step(home(env)) for _ in range(6)]
    assert [step.terminated.tolist() for step in steps] == [[False] * 4] * 5 + [[True] * 4]
    assert [seen(env, step, "count")[0].item() for step in steps] == [1, 2, 3, 4, 5, 0]
    step = env.step(home(env))
    knees = env.simulator.readings["xpos"][:, [4, 7, 10, 13], 2].mean(1)
    assert_allclose(step.metrics["reward/knees"], 2 * (knees - 0.1), atol=1e-6)
    assert_allclose(step.reward, 0.02 * sum(each for name, each in step.metrics.items() if "/" in name), rtol=1e-5)
    simulated = env.simulator.engine._batch.expand("dof_armature")[:, 6:8]
    assert_allclose(seen(env, step, "rotors", "privileged"), simulated, rtol=1e-6)
    assert 0.01 < simulated.min() < simulated.max() < 0.03


def test_a_disturbance_comes_as_often_as_it_says():
    env = walker(slots=200, randomize={"push_speed": 0, "lift": {"function": lift, "seconds": 0.08}})
    env.step(home(env))
    kicked = env.memory["kick"][:, 2] == 3
    env.step(home(env))
    assert 0.17 < kicked.float().mean() < 0.33
    assert (env.simulator.qvel[:, 2] > 1.5).tolist() == kicked.tolist()


def test_built_in_terms_can_be_changed_and_removed():
    changes = {"gait_clock": None, "gravity": {"history": 4}, "velocity": {"group": "actor"}}
    env = walker(observations=changes, terminations={"tilted": {"degrees": 10}, "too_low": None})
    frames = env.spec.deployment["observation_history"]["actor"]
    assert "gait_clock" not in frames and (frames["gravity"], frames["velocity"]) == (4, 1)
    angles = np.radians([0, 8, 12, 0]) / 2
    env.simulator.qpos[:, 2], env.simulator.qpos[:, 3], env.simulator.qpos[:, 4] = 1, np.cos(angles), np.sin(angles)
    env.simulator.qpos[3, 2] = 0.1
    assert env.step(home(env)).terminated.tolist() == [False, False, True, False]


def test_a_function_that_replaces_a_built_in_observation_keeps_its_group_and_its_sensor():
    terms = {name: {"function": counter} for name in ("height", "gravity", "command")}
    env = walker(slots=200, history=2, sensor_delay=0.01, noise=1, observations=terms)
    step = [env.step(home(env)) for _ in range(2)][-1]
    assert "height" not in env.layout["actor"] and (seen(env, step, "height", "privileged") == 2).all()
    assert seen(env, step, "command").tolist() == [[2]] * 200
    errors = seen(env, step, "gravity") - torch.tensor([0.5, 1.5])
    assert 0.045 < errors.abs().max() < 0.0501


def test_a_term_that_is_not_enabled_is_left_out_and_not_imported():
    off = {"x": {"function": "no_such_module:term", "enabled": False}}
    env = walker(observations=off, terminations=off, randomize=off, rewards={"x": off["x"] | {"weight": 1}})
    plain = walker()
    ours, theirs = env.step(home(env)), plain.step(home(plain))
    assert torch.equal(ours.obs["actor"], theirs.obs["actor"]) and torch.equal(ours.reward, theirs.reward)


def test_the_flat_environment_refuses_ground_that_a_recipe_makes():
    config = WalkConfig(scan={"enabled": True})
    with pytest.raises(ConfigError, match="flat floor"):
        WalkEnv(GO1, config, 1)
    with pytest.raises(ConfigError, match="flat floor"):
        walker(terrain={"kind": "stairs"})
    assert "scan" in locomotion.derived_recipe("go1-walk", "", {}).make_env(config, 1).spec.observations


def test_history_is_term_by_term_and_oldest_first_and_starts_again_with_each_episode():
    env = walker(slots=1, history=3, episode_seconds=0.08, observations={"count": {"function": counter}})
    steps = [env.step(home(env) + 0.04 * number) for number in range(1, 6)]
    counts = [seen(env, step, "count")[0].tolist() for step in steps]
    assert counts == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 0], [0, 0, 1]]
    assert steps[3].final_obs["actor"][0, env.layout["actor"]["count"]].tolist() == [2, 3, 4]
    assert_allclose(seen(env, steps[2], "last_action")[0], np.repeat([0.1, 0.2, 0.3], 12), atol=1e-6)
    assert seen(env, steps[2], "count", "state").tolist() == [[3]]


@pytest.mark.parametrize(("delay", "expected"), [(0.005, [0.75, 1.75, 2.75]), (0.03, [0, 0.5, 1.5])])
def test_sensors_are_read_late_by_their_delay(delay, expected):
    terms = {"late": {"function": counter, "sensor": True}, "prompt": {"function": counter}}
    env = walker(slots=1, sensor_delay=delay, observations=terms)
    steps = [env.step(home(env)) for _ in range(3)]
    assert [seen(env, step, "late").item() for step in steps] == pytest.approx(expected)
    assert [seen(env, step, "prompt").item() for step in steps] == [1, 2, 3]


def test_an_encoders_wrong_zero_shifts_both_its_reading_and_its_servo():
    env = walker(slots=8, randomize={"joint_zeros": 0.1})
    step, zeros = env.step(home(env)), env.parameters["joint_zeros"]
    assert 0.08 < zeros.abs().max() <= 0.1
    assert_allclose(
        seen(env, step, "joint_offsets"), env.simulator.qpos[:, 7:] - env.walker.home + zeros.numpy(), atol=1e-6
    )
    assert_allclose(env.simulator.engine._batch.bind("ctrl"), env.walker.home - zeros.numpy(), atol=1e-6)


def test_the_state_follows_feet_through_the_air_and_joints_through_a_step():
    env = walker(slots=1, randomize={"enabled": False})
    env.simulator.qpos[0, 2] += 0.05
    times = []
    for _ in range(8):
        before = env.simulator.qvel[0, 6:].copy()
        env.step(home(env))
        times.append((env.state().contacts[0, 0].item(), round(env.state().air_time[0, 0].item() / 0.02)))
        assert_allclose(env.state().joint_accelerations[0], (env.simulator.qvel[0, 6:] - before) / 0.02, atol=1e-3)
    flight = [touches for touches, _ in times].index(True)
    assert flight > 2 and [steps for _, steps in times[: flight + 2]] == [*range(1, flight + 1), flight, 0]


def test_the_default_actor_reads_only_what_a_robot_measures():
    env = WalkEnv(GO1, WalkConfig(commands={"standing": 1}), 2)
    terms = ["angular_velocity", "gravity", "joint_offsets", "joint_speeds", "last_action", "command", "gait_clock"]
    assert list(env.layout["actor"]) == terms
    assert_allclose(seen(env, env.reset(0), "gait_clock").norm(dim=1), 1, atol=1e-6)
    assert [name for name, group in env.spec.observations.items() if not group.privileged] == ["actor"]


@pytest.mark.parametrize("robot", [GO1, locomotion.G1])
def test_a_mirrored_robot_observes_the_mirror_image(robot):
    settings = EXACT | {"history": 2, "observe_errors": True, "randomize": {"enabled": False}}
    settings["commands"] = {"seconds": None}
    env, generator = WalkEnv(robot, WalkConfig(**settings), 2), torch.Generator().manual_seed(0)
    env.reset(0)
    mirror, simulator = env.spec.mirror, env.simulator

    def image(reflection, values):
        order, signs = reflection.tables(values.shape, "")
        return np.asarray(values)[order] * signs

    qpos, qvel, rest = simulator.qpos[0], simulator.qvel[0], env.walker.home
    simulator.qpos[1] = [*qpos[:7] * [1, -1, 1, 1, -1, 1, -1], *rest + image(mirror.action, qpos[7:] - rest)]
    simulator.qvel[1] = [*qvel[:6] * [1, -1, 1, -1, 1, -1], *image(mirror.action, qvel[6:])]
    env.memory["command"][:], env.memory["clock"][:] = (
        torch.tensor([[1, 2, 3], [1, -2, -3]]) / 5,
        torch.tensor([0.1, 0.6]),
    )
    for _ in range(3):
        offsets = 0.1 * torch.randn(len(rest), generator=generator).numpy()
        step = env.step(torch.tensor(rest + np.array([offsets, image(mirror.action, offsets)])))
    for group, (first, second) in step.obs.items():
        assert_allclose(image(mirror.observations[group], first), second, atol=0.1, err_msg=group)


def test_symmetry_needs_the_mirror_of_an_own_term():
    with pytest.raises(ConfigError, match="'count' doesn't say how it looks in a `mirror`"):
        hotlap.train(
            "go1-walk", **SMALL, env={"observations.count.function": counter}, **{"algo.symmetry.augment": True}
        )
    assert walker(observations={"count": {"function": counter, "mirror": 1}}).spec.mirror


def test_terms_are_compiled_together_and_give_the_same_numbers():
    weights = {"stride": 1, "foot_tilt": -1, "torque": -1e-4, "power": -1e-3, "joint_limits": -1}
    config = WalkConfig(**OWN | {"rewards": OWN["rewards"] | weights}, episode_seconds=0.1, observe_errors=True)
    eager, compiled, compiler = WalkEnv(GO1, config, 40), WalkEnv(GO1, config, 40), Compiler("kernels")
    compiled.compile_steps(compiler)
    for env in (eager, compiled):
        env.reset(0)
    for number in range(7):
        ours, theirs = (env.step(home(env) + 0.2 * math.sin(number)) for env in (compiled, eager))
        for name in ("obs", "final_obs", "reward", "terminated", "truncated", "metrics"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=2e-3, rtol=1e-3, equal_nan=True)
    assert (compiler.graphs, compiler.left_to_inductor) == (3, {})


def test_a_run_with_own_terms_resumes_exactly_and_is_scored(command):
    whole = hotlap.train("go1-walk", **SMALL | {"steps": 64}, env=OWN)
    hotlap.train("go1-walk", **SMALL, env=OWN, out="run")
    assert_same_state(hotlap.resume("run", steps=64, quiet=True), whole)
    assert "reward/knees" in read_metrics("run")[-1]
    results = json.loads(command("eval", "run", "--json", "--episodes", 2, "env.terminations.old.steps=4").stdout)
    assert (results["length_mean"], results["fall_rate"]) == (4, 1)


def test_someone_elses_run_imports_no_term_until_it_is_named(monkeypatch, tmp_path):
    hotlap.train("go1-walk", **SMALL, env={"terminations": OWN["terminations"]}, out="run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else"))
    shutil.copytree("run", "theirs")
    for call in (lambda: hotlap.evaluate("theirs", episodes=1), lambda: hotlap.resume("theirs", steps=64)):
        with pytest.raises(ConfigError, match=r"(?s)no record that you trained.*test_terms:old"):
            call()
    assert hotlap.evaluate("theirs", episodes=1, env={"terminations": OWN["terminations"]})["length_mean"] == 6
    hotlap.resume("theirs", steps=64, env={"terminations": OWN["terminations"]}, quiet=True)


def test_naming_a_finished_runs_terms_to_resume_records_them(monkeypatch, tmp_path):
    hotlap.train("go1-walk", **SMALL, env={"terminations": OWN["terminations"]}, out="run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else"))
    hotlap.resume("run", env={"terminations.old": {"function": "test_terms:old", "steps": 6}}, quiet=True)
    assert hotlap.evaluate("run", episodes=1)["length_mean"] == 6


def test_an_evaluation_refuses_what_has_no_effect_but_lets_a_term_be_named():
    hotlap.train("go1-walk", **SMALL, env=OWN, out="run")
    for key in ("terrain.height", "randomize.push_speed"):
        with pytest.raises(ConfigError, match=f"env.{key} has no effect"):
            hotlap.evaluate("run", episodes=1, env={key: 0.1})
    assert hotlap.evaluate("run", episodes=1, env=OWN)["length_mean"] == 6


def test_a_run_resumes_with_a_function_that_has_moved_but_not_with_another():
    hotlap.train("go1-walk", **SMALL, env={"terminations": OWN["terminations"]}, out="run")
    Path("moved_terms.py").write_text("def old(state, steps):\n    return state.age >= steps\n\nyoung = old\n")
    with pytest.raises(ConfigError, match=r"can't change 'env\.terminations'"):
        hotlap.resume("run", steps=64, env={"terminations.old.function": "moved_terms:young"})
    hotlap.resume("run", steps=64, env={"terminations.old.function": "moved_terms:old"}, quiet=True)
    assert read_config(RunFolder.open("run")).env["terminations"]["old"]["function"] == "moved_terms:old"
    assert hotlap.evaluate("run", episodes=1)["length_mean"] == 6


def test_functions_in_a_list_are_kept_by_name():
    assert configure("go1-walk", {"env.terrain.kind": ["stairs", counter]})[0].env["terrain"]["kind"] == [
        "stairs",
        "test_terms:counter",
    ]


def test_a_package_derives_a_recipe_whose_terms_need_no_trust():
    recipe = locomotion.derived_recipe("go2-walk", "Knees up", {"env": OWN, "algo.lr": 1e-3})
    target = RecipeTarget("knees", recipe)
    env = target.complete(target.settings["env"])
    assert env["rewards"]["knees"].items() >= {"function": "test_terms:knee_height", "weight": 2, "wanted": 0.1}.items()
    assert not target.needing_trust(env) and target.settings["algo"]["lr"] == 1e-3
    env["rewards"]["knees"]["function"] = "os:system"
    assert list(target.needing_trust(env)) == ["rewards"]


def test_a_derived_recipe_addresses_its_stages_as_overrides_do():
    changes = {"steps": 5, "earlier.teacher.steps": 7, "env.noise": 2}
    settings = locomotion.derived_recipe("go1-rough", "Brief", changes).settings
    assert [stage["steps"] for stage in settings["stages"]] == [7, 5] and settings["env"]["noise"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewards.slipp": -1}, "Unknown key 'env.rewards.slipp'. Did you mean 'env.rewards.slip'"),
        ({"rewards.x.function": knee_height}, r"env.rewards.x.weight"),
        ({"rewards.x": {"function": lambda state: 1, "weight": 1}}, "Define it with `def` at the top level"),
        ({"rewards.x": {"function": "test_terms:knee_hight", "weight": 1}}, "env.rewards.x: .* 'knee_height'"),
        ({"rewards.x": {"function": "__main__:gone", "weight": 1}}, "Move it to a module"),
        ({"rewards.x": {"function": knee_height, "weight": 1, "wantd": 1}}, "unexpected keyword argument 'wantd'"),
        ({"rewards.x": {"function": column, "weight": 1}}, r"\[slots\], with 4 slots, not torch.int64 \[4, 1\]"),
        ({"rewards.x": {"function": array, "weight": 1}}, "PyTorch tensor .* not ndarray"),
        ({"rewards.x": {"function": in_place, "weight": 1}}, "env.rewards.x changes the state in place"),
        ({"rewards.x": {"function": random, "weight": 1}}, "env.rewards.x gave two results"),
        ({"observations.x.function": no_such_body}, "No body of the robot matches 'FR_calv'. Did you mean 'FR_calf'"),
        ({"observations.x": {"function": counter, "group": "critic"}}, "must be actor or privileged"),
        ({"observations.gravty.noise": 1}, "env.observations.gravty needs a function"),
        ({"observations.gravty": None}, "removes no built-in term. Did you mean 'gravity'"),
        ({"rewards.x": None}, "give env.rewards.x.enabled=false"),
        ({"rewards.slip.weight": 1}, "env.rewards.slip is built in, and has no keys below it"),
        ({"observations.height.noise": 0.1}, "env.observations.height.noise has no effect"),
        ({"terminations.x.function": counter}, "must return a boolean"),
        ({"randomize.x.function": no_such_field}, "no real-valued field 'body_mas'. Did you mean 'body_mass'"),
        ({"randomize.x.function": one_mass}, r"'body_mass' as a tensor \[4, 14\]"),
        ({"randomize.x.function": one_mass, "randomize.enabled": False}, "env.randomize.x has no effect"),
    ],
)
def test_a_mistake_in_a_term_is_named_at_the_start(settings, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train("go1-walk", **SMALL, env=settings)
