"""The built-in robots against their published models, and every registered recipe."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from helpers import assert_same_state, slow
from numpy.testing import assert_allclose
from pydantic import BaseModel

import hotlap
from hotlap.algos.registry import CONFIGS
from hotlap.config.configuring import configure
from hotlap.config.overrides import merge
from hotlap.config.recipes import load_recipe, recipe_names
from hotlap.config.run_config import RunConfig
from hotlap.locomotion import rewards
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.robots.go2 import GO2
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.walk import WalkEnv

ROBOTS = {"go1": (GO1, 12.743), "go2": (GO2, 15.206), "g1": (G1, 33.341)}
every_robot = pytest.mark.parametrize("name", ROBOTS)


def published_file(name):
    path = Path(__file__).parents[3] / f"shared/robots/{name}.xml"
    return path if path.exists() else pytest.skip("needs the published models")


def published(name):
    spec = mujoco.MjSpec.from_file(str(published_file(name)))
    if name == "go2":  # that file has no floor, and not Menagerie's time step and damping
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1))
    model = spec.compile()
    if name == "go2":
        model.opt.timestep, model.dof_damping[6:] = 0.002, 2
    return model


def posed(model, joints, base, angles):
    data = mujoco.MjData(model)
    data.qpos[:7], data.qpos[model.jnt_qposadr[joints]] = base, angles
    mujoco.mj_forward(model, data)
    return data


@every_robot
@pytest.mark.parametrize("physics", ["fast", "reference"])
def test_masses_limits_and_kinematics_match_the_published_model(name, physics):
    theirs, walker, rng = published(name), Walker(ROBOTS[name][0], WalkConfig()), np.random.default_rng(0)
    ours = walker.model(physics)
    assert ours.body_mass.sum() == pytest.approx(ROBOTS[name][1], abs=1e-3)
    assert walker.joints == [theirs.joint(joint).name for joint in theirs.actuator_trnid[:, 0]]
    torques = np.maximum(theirs.actuator_forcerange, theirs.jnt_actfrcrange[theirs.actuator_trnid[:, 0]])[:, 1]
    assert_allclose(walker.servos.max_torque, torques)
    for _ in range(20):
        angles, attitude, found = rng.uniform(*walker.limits.T), rng.normal(size=4), []
        for model in (ours, theirs):
            joints = model.actuator_trnid[:, 0]
            data = posed(model, joints, [0, 0, 2, *attitude / np.linalg.norm(attitude)], angles)
            bodies, speeds = [1, *model.jnt_bodyid[joints]], model.jnt_dofadr[joints]
            fixed = (
                model.body_mass[bodies],
                model.jnt_range[joints],
                model.dof_damping[speeds],
                model.dof_armature[speeds],
            )
            found.append((*fixed, data.xpos[bodies], data.xipos[bodies], data.cinert[bodies]))  # cinert: inertias
        for mine, original in zip(*found, strict=True):
            assert_allclose(mine, original, atol=2e-4 if name == "g1" else 1e-6)  # its sides differ a little


@every_robot
@pytest.mark.parametrize("attitude", [(1, 0, 0, 0), (0.6, 0.8, 0, 0), (0, 1, 0, 0), (0.8, 0, 0.6, 0)])
def test_reference_physics_moves_like_the_published_model(name, attitude):
    """Dropped on its feet, side, back or nose, so that body contacts count too."""
    theirs, walker = published(name), Walker(ROBOTS[name][0], WalkConfig())
    ours, ends = walker.model("reference"), []
    for option in ("timestep", "solver", "iterations", "integrator", "cone", "impratio"):
        assert getattr(ours.opt, option) == getattr(theirs.opt, option)
    assert (ours.ngeom, ours.npair) == (theirs.ngeom, theirs.npair)
    theirs.actuator_gainprm, theirs.actuator_biasprm = ours.actuator_gainprm, ours.actuator_biasprm
    theirs.actuator_forcerange, theirs.actuator_forcelimited = ours.actuator_forcerange, 1  # the G1's are on joints
    for model in (ours, theirs):
        joints = model.actuator_trnid[:, 0]
        data = posed(model, joints, [0, 0, walker.standing_height + 0.1, *attitude], walker.home)
        for step in range(250):
            data.ctrl = walker.home + 0.2 * np.sin(step / 20 + np.arange(model.nu))
            mujoco.mj_step(model, data)
        ends.append([*data.qpos[:7], *data.qpos[model.jnt_qposadr[joints]]])
    assert_allclose(*ends, atol=2e-3 if name == "go1" else 2e-2)


@every_robot
def test_the_stepping_pose_puts_feet_where_the_command_wants_them(name):
    commands = {"forward": (0.4, 0.4), "sideways": (0.2, 0.2), "yaw": (0, 0), "standing": 0}
    env = WalkEnv(ROBOTS[name][0], WalkConfig(gait_hz=2, step_height=0.06, commands=commands), 1)
    env.reset(0)
    walker, swings_first = env.walker, env.walker.feet.phases == 0
    assert swings_first.tolist() == ([False, True] if name == "g1" else [True, False, False, True])
    for clock, swinging, standing in ((0, (-0.05, -0.025, 0), (0.05, 0.025, 0)), (0.25, (0, 0, 0.06), (0, 0, 0))):
        env.memory["clock"][:] = clock
        env.simulator.qpos[0] = walker.standing
        env.simulator.qpos[0, walker.angles] += rewards.stepping_pose(env.state())[0].numpy()
        env.simulator.engine._batch.forward()
        expected = np.where(swings_first[:, None], swinging, standing)
        assert_allclose(env.state().foot_positions[0].numpy() - walker.feet.places, expected, atol=0.01)


def test_friction_reaches_a_robot_whose_contacts_are_pairs():
    slid = []
    for friction in (0.01, 1):
        env = WalkEnv(G1, WalkConfig(randomize={"friction": (friction, friction), "push_speed": 0}), 1)
        env.reset(0)
        env.simulator.qvel[0, 1], start = 0.5, env.state().foot_positions[0, :, 1]
        for _ in range(10):
            env.step(torch.tensor(env.walker.home)[None])
        slid.append((env.state().foot_positions[0, :, 1] - start).min())
    assert slid[0] > 0.07 > 0.03 > slid[1]


@pytest.mark.parametrize("name", [name for name in recipe_names() if "walk" in name])
def test_every_walking_recipe_builds_steps_and_has_the_sizes_that_it_declares(name):
    config, target, *_ = configure(name, {})
    for settings in (config.env, merge(config.env, target.evaluation)):
        with target.opened(settings, 3) as env:
            steps = [env.reset(0), *(env.step(torch.tensor([env.spec.action.offset] * 3)) for _ in range(3))]
            declared = {group: (3, *each.shape) for group, each in env.spec.observations.items()}
            assert all({group: values.shape for group, values in step.obs.items()} == declared for step in steps)
            terms = np.array([term(env.state()).numpy() for term in rewards.TERMS.values()])
            assert terms.shape == (len(rewards.TERMS), 3) and np.isfinite(terms).all() and (steps[-1].reward > 0).all()


def test_g1_has_29_joints_and_its_own_commands():
    config, target, *_ = configure("g1-walk", {})
    ranges = [list(merge(config.env, target.evaluation)["commands"][axis]) for axis in ("forward", "sideways", "yaw")]
    assert ranges == [[-0.6, 1], [-0.4, 0.4], [-0.8, 0.8]] and len(Walker(G1, WalkConfig()).joints) == 29
    large = configure("g1-walk-gpu", {})[0]
    assert (large.algo.name, large.num_envs, large.algo.batch_size) == ("fastsac", 2048, 8192)


@pytest.mark.parametrize(
    ("recipe", "algo"),
    [
        *(("go1-walk", "fastsac"), ("go2-walk", "sac"), ("g1-walk", "ppo")),
        *(slow("go1-walk", "ppo"), slow("go2-walk", "fastsac"), slow("g1-walk", "sac")),
        *(slow("go1-walk", "sac"), slow("go2-walk", "ppo"), slow("g1-walk", "fastsac")),
    ],
)
def test_either_algorithm_runs_on_any_robot_and_resumes_exactly(recipe, algo):
    replay = {} if algo == "ppo" else {"warmup_steps": 16, "batch_size": 16, "buffer_size": 500, "updates_per_step": 1}
    settings = {"algo": {"name": algo, "horizon": 8, "schedule": "constant", **replay}}
    settings |= {"num_envs": 4, "env": {"noise": 1, "latency": [0, 0.03]}, "compile": "off", "quiet": True}
    whole = hotlap.train(recipe, **settings, steps=96)
    assert_same_state(hotlap.resume(hotlap.train(recipe, **settings, steps=64).folder, steps=96, quiet=True), whole)


def mutable_parts(value):
    if isinstance(value, BaseModel):
        assert value.model_config["frozen"]
        value = tuple(vars(value).values())
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    own = {id(value)} if isinstance(value, dict | list | set | np.ndarray) else set()
    return own.union(*map(mutable_parts, children))


def test_no_two_configs_share_anything_mutable():
    recipes = [load_recipe(name) for name in recipe_names()]
    configs = [kind() for kind in (RunConfig, WalkConfig, hotlap.ModelConfig, *CONFIGS.values()) for _ in range(2)]
    configs += [configure(name, {})[0] for name in recipe_names() * 2]
    configs += [[getattr(recipe, key, ()) for key in ("settings", "evaluation", "alternatives")] for recipe in recipes]
    parts = [mutable_parts(config) for config in configs]
    assert len(set().union(*parts)) == sum(map(len, parts)) > 20
