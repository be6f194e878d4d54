"""Bundles for Unitree's controller, read by examples/unitree_controller.py, which knows nothing of hotlap."""

import runpy
import shutil
from pathlib import Path

import mujoco
import numpy as np
import onnx
import pytest
import torch
import yaml
from helpers import TINY, tiny
from numpy.testing import assert_allclose
from test_motion_tracking import saved
from test_tracking_clips import standing
from toys import Aim

import hotlap
from hotlap.deploy.unitree import bundle as bundling
from hotlap.deploy.unitree.obstacles import require_deployable
from hotlap.deploy.unitree.parameters import deploy_yaml
from hotlap.store.folder import RunFolder
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.go2 import GO2
from hotlap.tasks.locomotion.simulation.model import describe
from hotlap.tasks.locomotion.walk import WalkEnv

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples/unitree_controller.py"))
Controller, Robot, MOTORS = EXAMPLE["Controller"], EXAMPLE["Robot"], EXAMPLE["MOTORS"]
# These are the motors of the shuffled robot's joints. The order is not its own inverse, so a map the wrong way shows.
SHUFFLED = [3, 0, 9, 6, 4, 1, 10, 7, 5, 2, 11, 8]
EXACT = {"noise": 0, "latency": 0, "sensor_delay": 0, "stagger": False, "randomize": {"enabled": False}}


def own_file(order=range(12), folder=Path()):
    """Write the Go2 as a user's file with its actuators in this order. Motor m has a kp of 40 + m."""
    spec = describe(GO2)
    for servo in list(spec.actuators):
        spec.delete(servo)
    for motor in order:
        servo = spec.add_actuator(target=f"{MOTORS[12][motor]}_joint", trntype=mujoco.mjtTrn.mjTRN_JOINT)
        servo.set_to_position(kp=40 + motor, kv=0.5 + motor / 100)
    (path := folder / "robot.xml").write_text(spec.to_xml())
    return str(path)


def trained(recipe="go2-walk", **settings):
    return hotlap.train(recipe, **TINY | {"steps": 1, "compile": "off"} | settings)


def enlarge_actions(run):
    """An untrained policy hardly moves. This one's actions vary with what it observes, and some pass the limits."""
    policy = hotlap.load(run)._policy
    output = policy.head.output
    output.weight.copy_(torch.randn(output.weight.shape, generator=torch.Generator().manual_seed(0)) / 20)
    output.bias[:4] = torch.tensor([9.0, -9.0, 0.5, -0.5])
    return policy


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """The settings, the agent and the bundle of a Go2 whose joints are in another order than its motors."""
    folder = tmp_path_factory.mktemp("shuffled")
    env = {"model": own_file(SHUFFLED, folder), "history": 3, "commands": {"forward": (-0.3, 0.7)}, "gait_hz": 2}
    run = trained(env=env, out=folder / "run").folder
    agent = hotlap.Agent(enlarge_actions(run), run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(RunFolder(run).checkpoints.load("last")), "policy", lambda *_: agent._policy)
        return env, agent, hotlap.export(run, "unitree")


def follow(env, agent, bundle, steps=8):
    """Drive the task with the controller, and compare each observation and target with the task's and the agent's."""
    controller, walker = Controller(bundle), env.walker
    model, spans = env.simulator.model, env.spec.deployment["observation_terms"]["actor"]
    joints = [model.joint(f"{name}_joint").id for name in MOTORS[len(walker.joints)]]
    motor_of = [joints.index(model.joint(name).id) for name in walker.joints]

    def readings():
        qpos, qvel = env.simulator.qpos[0].copy(), env.simulator.qvel[0].copy()
        sensors = qpos[3:7], qvel[3:6], qpos[model.jnt_qposadr[joints]], qvel[model.jnt_dofadr[joints]]
        return sensors, env.memory["command"][0].numpy().copy()

    obs, all_targets = env.reset(0).obs, []
    controller.reset(*readings())
    controller.phase = float(env.memory["clock"][0]) - 0.02 * env.spec.deployment["gait_hz"]  # It ticks, then is read.
    for _ in range(steps):
        targets = controller.step(*readings())[motor_of]
        for (name, span), frames in zip(spans.items(), controller.history.values(), strict=True):
            assert_allclose(np.ravel(frames), obs["actor"][0, slice(*span)], atol=1e-4, err_msg=name)
        assert_allclose(targets, agent.act(obs)[0], atol=1e-4)
        obs = env.step(torch.tensor(targets[None], dtype=torch.float32)).obs
        all_targets.append(targets)
    return np.array(all_targets)


def test_the_controller_observes_and_acts_as_the_task_and_the_agent_do(shuffled):
    settings, agent, bundle = shuffled
    env = WalkEnv(GO2, WalkConfig(**settings | EXACT), 1)
    targets = follow(env, agent, bundle)
    # Two joints are at their limits, where the last action must be the clipped one.
    assert_allclose(targets[:, :2], np.tile([1.0472, -1.0472], (8, 1)), atol=1e-5)
    assert np.ptp(targets[:, 2:], axis=0).min() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fastsac", "td3", "bc", "g1"])
def test_other_algorithms_and_the_humanoid_do_too(kind):
    recipe, robot = ("g1-walk", G1) if kind == "g1" else ("go2-walk", GO2)
    settings = {"history": 2, "action_scale": 0.3, "observations": {"gravity": {"history": 4}, "joint_speeds": None}}
    settings |= {"gait_hz": 3, "commands": {"forward": (0, 0.5), "sideways": (-0.1, 0.1), "yaw": (-0.2, 0.3)}}
    algo = {"name": "bc", "teacher": str(trained(env=settings).folder)} if kind == "bc" else None
    algo = algo or tiny("fastsac" if kind == "g1" else kind)["algo"]
    agent = trained(recipe, algo=algo, env=settings, steps=96)
    bundle = hotlap.export(agent.folder, "unitree")
    config = WalkConfig(**settings | EXACT)
    assert np.ptp(follow(WalkEnv(robot, config, 1), agent, bundle), axis=0).max() > 1e-3


def test_the_files_are_as_the_controller_reads_them(shuffled):
    _, agent, bundle = shuffled
    config = yaml.safe_load((bundle / "params/deploy.yaml").read_text())
    assert bundle == agent.folder / "unitree" and (config["joint_ids_map"], config["step_dt"]) == (SHUFFLED, 0.02)
    assert config["stiffness"] == pytest.approx(40 + np.arange(12))
    assert config["damping"] == pytest.approx(0.5 + np.arange(12) / 100)
    action = config["actions"]["JointPositionAction"]
    assert config["default_joint_pos"] == action["offset"] == [0] * 4 + [0.9] * 4 + [-1.8] * 4
    assert action["joint_ids"] is None and action["clip"][-1] == pytest.approx([-2.7227, -0.83776])
    assert config["commands"]["base_velocity"]["ranges"]["lin_vel_x"] == [-0.3, 0.7]
    terms = config["observations"]
    assert terms["base_ang_vel"] == {"params": {}, "clip": None, "scale": [1, 1, 1], "history_length": 3}
    assert terms["gait_phase"] == {"params": {"period": 0.5}, "clip": None, "scale": [1, 1], "history_length": 1}

    model = onnx.load(bundle / "exported/policy.onnx")
    ends = [*model.graph.input, *model.graph.output]
    shapes = {end.name: [size.dim_value for size in end.type.tensor_type.shape.dim] for end in ends}
    assert shapes == {"obs": [1, 3 * 42 + 5], "actions": [1, 12]}
    # The controller comes with onnxruntime 1.22, which reads no later versions than these.
    assert model.ir_version <= 10 and all(each.version <= 22 and not each.domain for each in model.opset_import)


@pytest.mark.parametrize(("name", "robot"), [("go2", GO2), ("g1", G1)])
def test_the_example_drives_the_motors_of_a_published_model(name, robot):
    if not (file := ROOT.parent / f"shared/robots/{name}.xml").exists():
        pytest.skip("needs the published models")
    env = WalkEnv(robot, WalkConfig(), 1)
    config = yaml.safe_load(deploy_yaml(env.spec))
    home, motors = np.array(config["default_joint_pos"]), MOTORS[len(config["stiffness"])]
    assert config["joint_ids_map"] == list(range(len(motors)))
    plain, loaded = (Robot(file, motors, damping=2, payload=payload) for payload in (0, 2))
    assert loaded.model.body_subtreemass[1] == pytest.approx(plain.model.body_subtreemass[1] + 2)
    assert plain.model.opt.timestep == 0.002 and (plain.model.dof_damping[6:] == 2).all()
    plain.stand(home)
    assert plain.standing_height == pytest.approx(robot.standing_height, abs=0.03) and not plain.has_fallen()
    plain.step(home + 0.1 * np.eye(len(motors))[1] + 100 * np.eye(len(motors))[2], 50, 1)
    torques = [plain.data.joint(f"{motor}_joint").qfrc_actuator[0] for motor in motors[:3]]
    assert torques == pytest.approx([0, 5, {"go2": 45.43, "g1": 88}[name]])


def test_the_example_delays_targets_and_counts_falls(shuffled, monkeypatch):
    controller, robot, sent = Controller(shuffled[2]), Robot(own_file(), MOTORS[12]), []
    monkeypatch.setattr(robot, "step", lambda targets, *_: sent.append(targets))
    assert [fell for *_, fell in EXAMPLE["walk"](controller, robot, 0.06, 0.03, 0)] == [False] * 3
    assert [np.array_equal(targets, controller.home) for targets in sent] == [True] * 15 + [False] * 15
    controller.config["stiffness"] = [0] * 12
    falls = [fell for *_, fell in EXAMPLE["walk"](controller, Robot(own_file(), MOTORS[12], damping=0), 0.6, 0, 0)]
    assert 2 <= sum(falls) <= 4  # A limp robot drops, and is stood up again.


def height(state):
    return state.height


REFUSALS = {
    "three at once": (
        {"env": {"observe_velocity": True, "clock_stops": True}, "model": {"memory": "gru"}},
        r"(?s)'velocity'.*env.observe_velocity=false.*'gait_clock'.*env.clock_stops=false.*model.memory=none",
    ),
    "privileged": (
        {"model": {"actor_groups": ["actor", "privileged"]}},
        r"group 'privileged' \(height, .*model.actor_groups=actor",
    ),
    "scan": (
        {"env": {"scan": {"enabled": True}}, "model": {"actor_groups": ["actor", "scan"]}},
        r"group 'scan'.*model.actor_groups=actor",
    ),
    "own terms": (
        {"env": {"observations": {name: {"function": "test_unitree:height"} for name in ("gravity", "sonar")}}},
        r"(?s)'gravity', a term of your own.*'sonar', a term of your own.*env.observations.sonar=null",
    ),
    "moved term": (
        {"env": {"observations": {"contacts": {"group": "actor"}}}},
        r"'contacts', which the controller lacks.*env.observations.contacts=null",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_the_controller_lacks_is_refused_by_name(case):
    settings, message = REFUSALS[case]
    with pytest.raises(hotlap.ConfigError, match=message):
        hotlap.export(trained(**settings).folder, "unitree", "bundle")
    assert not Path("bundle").exists()


def test_unknown_and_missing_motors_are_refused(shuffled, monkeypatch):
    policy = shuffled[1]._policy
    joints = policy.spec.deployment["joints"]
    for names, message in (["knee", *joints[1:]], "joint 'knee' is no motor"), (joints[1:], "target: FL_hip_joint"):
        monkeypatch.setitem(policy.spec.deployment, "joints", names)
        with pytest.raises(hotlap.ConfigError, match=message):
            require_deployable(policy)


def test_a_policy_that_tracks_a_motion_is_refused():
    run = trained("g1-track", algo={"buffer_size": 999}, env={"motion": saved(standing(7))}).folder
    with pytest.raises(hotlap.ConfigError, match=r"follows velocity commands.*lacks: .*reference_targets"):
        hotlap.export(run, "unitree")


def test_a_run_without_a_robot_is_refused(command):
    result = command("export", hotlap.train(Aim, **TINY, steps=1).folder, "--format", "unitree")
    assert result.returncode == 2 and "is for a walking robot" in result.stderr


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["exported/policy.onnx", "params/deploy.yaml"])
def test_a_file_that_is_the_users_is_not_replaced(shuffled, name):
    _, agent, bundle = shuffled
    with (shutil.copytree(bundle, Path("mine")) / name).open("ab") as file:
        file.write(b"# tuned on the robot\n")
    before = contents("mine")
    with pytest.raises(hotlap.ConfigError, match=f"{name} is not .* another folder"):
        hotlap.export(agent.folder, "unitree", "mine")
    with pytest.raises(hotlap.ConfigError, match="is a file, and a bundle is a folder"):
        hotlap.export(agent.folder, "unitree", f"mine/{name}")
    assert contents("mine") == before


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True])
def test_an_earlier_bundle_is_replaced_only_by_one_that_matches(shuffled, faulty, command, monkeypatch):
    _, agent, bundle = shuffled
    (shutil.copytree(bundle, Path("mine")) / "params/notes.txt").write_text("mine")
    before = contents("mine")
    if faulty:
        monkeypatch.setattr(bundling.RawActions, "forward", lambda self, obs: self.targets(obs) - self.offset)
    result = command("export", agent.folder, "--format", "unitree", "--output", "mine")
    changed = [name for name, data in contents("mine").items() if data != before[name]]
    if faulty:
        assert result.returncode == 1 and "differ from the policy's" in result.stderr and not changed
    else:
        assert result.stdout == "mine\n" and changed == ["exported/policy.onnx"]
    assert contents("mine").keys() == before.keys()


def test_a_bundles_policy_is_not_scored_as_if_it_gave_targets(shuffled, command):
    result = command("eval", shuffled[2] / "exported/policy.onnx")
    assert result.returncode == 2 and "is part of a bundle" in result.stderr
