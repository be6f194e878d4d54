"""What an MJCF file says reaches the simulation and the export, or is refused by name."""

import json
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from helpers import slow
from numpy.testing import assert_allclose

import hotlap
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.walk import WalkEnv

PLANE = '<geom name="ground" type="plane" size="1 1 1"/>'
LEGS = {"a": "0.2 0.1", "b": "0.2 -0.1", "c": "-0.2 0.1", "d": "-0.2 -0.1"}
HOME = np.array([0.5, -1.0] * 4)
HEIGHT = 0.3 * np.cos(0.5) + 0.02
SERVO = 'position kp="40" kv="1"'


def simulate(env, targets):
    env.simulator.step(torch.from_numpy(targets)[:, None], torch.zeros(len(targets)))


def dog(
    drive=SERVO, joint="", foot="", trunk="", inside="", world=PLANE, after="", more="", angles=HOME, key=""
) -> str:
    """Four legs, each with a hip and a knee. The arguments are attributes and elements to add."""
    limb = '<geom type="capsule" size="0.01" fromto="0 0 0 0 0 -0.13" mass="0.3"/>'
    legs = "".join(
        f"""<body name="thigh_{leg}" pos="{place} 0"><joint name="hip_{leg}" class="leg"/>{limb}
        <body name="shin_{leg}" pos="0 0 -0.15"><joint name="knee_{leg}" class="leg"/>{limb}
        <geom name="foot_{leg}" size="0.02" pos="0 0 -0.15" mass="0.05" {foot}/></body></body>"""
        for leg, place in LEGS.items()
    )
    drives = "".join(f'<{drive} joint="{part}_{leg}"/>' for leg in LEGS for part in ("hip", "knee") if drive)
    return f"""<mujoco><compiler angle="radian"/>
    <default><joint axis="0 1 0" range="-2.9 2.9" armature="0.02"/><default class="leg"><joint {joint}/></default>
    </default><worldbody>{world}<body name="trunk" {trunk}><freejoint/>
    <geom type="box" size="0.2 0.06 0.03" mass="4"/>{legs}{inside}</body>{after}</worldbody>
    <actuator>{drives}</actuator>
    {more}<keyframe><key name="home" qpos="0 0 0.3 1 0 0 0 {" ".join(map(str, angles))}" {key}/></keyframe></mujoco>"""


def config_for(text, name="dog.xml", **settings):
    Path(name).write_text(text)
    return WalkConfig(**{"model": name, "stagger": False, "randomize": {"enabled": False}, **settings})


def env_for(text, slots=1, **settings):
    env = WalkEnv(GO1, config_for(text, **settings), slots)
    env.reset(0)
    return env


def hold(env, steps=40):
    return [env.step(torch.tensor(env.walker.home).repeat(env.spec.slots, 1)) for _ in range(steps)][-1]


def privileged(env, step, term):
    return step.obs["privileged"][:, env.layout["privileged"][term]].numpy()


def as_is(target, *_):
    return target


def torque(target, angle, speed, facts):
    return facts["kp"] * (target - angle) - facts["kd"] * speed


# Each actuator, with the control that a program would give it in plain MuJoCo to reach a target angle.
DRIVES = {
    SERVO: as_is,
    'position kp="40"': as_is,
    'position kp="40" dampratio="0.5" inheritrange="0.4"': as_is,
    'position kp="40" kv="1" ctrlrange="-1.1 0.6" forcerange="-3 5"': as_is,
    'position kp="40" kv="0.5" timeconst="0.05" armature="0.03" damping="0.4 0.1"': as_is,
    'position kp="40" kv="1" delay="0.03" nsample="16"': as_is,
    'position kp="10" kv="0.2" gear="-2" ctrlrange="-1.2 2.2" forcerange="-3 2" armature="0.004" damping="0.1"': (
        lambda target, *_: -2 * target
    ),
    'general gainprm="20" biastype="affine" biasprm="4 -40 -1" dyntype="filterexact" dynprm="0.04" actrange="-2.4 1"': (
        lambda target, *_: 2 * target - 0.2
    ),
    'pid kp="40" kv="1" input="pos" posrange="-1.1 0.6"': as_is,
    'motor ctrlrange="-3 4"': torque,
    'motor gear="-5" ctrlrange="-1 1" forcerange="-0.6 2" armature="0.001"': lambda *state: torque(*state) / -5,
    'general gainprm="2" ctrlrange="-2 2" damping="0.3"': lambda *state: torque(*state) / 2,
    'velocity kv="0.8" forcerange="-5 5"': lambda target, angle, _, facts: facts["kp"] * (target - angle) / 0.8,
}
TAIL = '<body pos="-0.25 0 0"><joint {}/><geom size="0.03" pos="-0.1 0 0" mass="0.5"/></body>'
BUMP = '<geom size="0.02" pos="0.12 0.1 -0.19" mass="0.1"/>'  # which a shin runs into
FEATURES = [
    {"joint": 'damping="0.7 0.05"'},
    {"joint": 'frictionloss="0.5"'},
    {"joint": 'stiffness="3" springref="0.2"'},
    {"joint": 'actuatorfrcrange="-2 3"'},
    {"foot": 'friction="0.1" priority="1"'},
    {"foot": 'condim="6" friction="1 0.05 0.05" solref="0.04 0.7"'},
    {"trunk": 'gravcomp="0.8"'},
    {"inside": TAIL.format('stiffness="2" damping="0.05"'), "angles": [*HOME, 0]},
    {"inside": TAIL.format('type="ball" range="0 0.5"'), "angles": [*HOME, 1, 0, 0, 0]},
    {"inside": BUMP},
    {"world": PLANE + '<geom type="box" size="0.1 0.3 0.01" pos="0.2 0 0.01"/>'},
    {"world": PLANE + '<body mocap="true"><geom type="box" size="1 1 0.02"/></body>', "key": 'mpos="0 0 0.03"'},
    {"more": '<option gravity="0.5 0 -5" density="100" viscosity="0.1" wind="2 0 0"/>'},
    {"more": '<option o_friction="0.1 0.1"><flag override="enable"/></option>'},
    {"more": '<contact><pair geom1="foot_a" geom2="ground" friction="0.05 0.05"/></contact>'},
    {"inside": BUMP, "more": '<contact><exclude body1="trunk" body2="shin_a"/></contact>'},
    {"more": '<equality><joint joint1="hip_a" joint2="hip_b"/></equality>'},
    {"more": '<tendon><fixed stiffness="5" damping="0.2"><joint joint="hip_a" coef="1"/></fixed></tendon>'},
]


def assert_moves_like_plain_mujoco(drive, physics, **parts):
    """Returns where it ends. With `fast`, plain MuJoCo gets the same step and solver, and nothing else."""
    env = env_for(dog(drive, **parts), physics=physics)
    model, control = mujoco.MjModel.from_xml_path("dog.xml"), DRIVES[drive]
    if physics == "fast":
        for name in ("timestep", "integrator", "solver", "iterations", "cone"):
            setattr(model.opt, name, getattr(env.simulator.model.opt, name))
    facts = {name: np.array(env.spec.deployment[name]) for name in ("kp", "kd")}
    mujoco.mj_resetDataKeyframe(model, data := mujoco.MjData(model), 0)
    data.qpos, data.qvel = env.simulator.qpos[0], env.simulator.qvel[0]
    resting = control(HOME, HOME, 0, facts)
    data.act = resting[: model.na]
    for index in range(model.nu if model.nhistory else 0):
        mujoco.mj_initCtrlHistory(model, data, index, None, np.full((16, 1), resting[index]))
    for step in range(15):
        target = HOME + 0.3 * np.sin(step / 2 + np.arange(8))
        simulate(env, target[None])
        for _ in range(round(0.02 / model.opt.timestep)):
            data.ctrl = control(target, data.qpos[7:15], data.qvel[6:14], facts)
            mujoco.mj_step(model, data)
    assert_allclose(env.simulator.qpos[0], data.qpos, atol=1e-6)
    return data.qpos[:15].copy()


@pytest.mark.parametrize("physics", ["fast", slow("reference")])
def test_each_feature_changes_the_motion_as_in_plain_mujoco(physics):
    plain = assert_moves_like_plain_mujoco(SERVO, physics)
    for feature in FEATURES:
        assert np.abs(assert_moves_like_plain_mujoco(SERVO, physics, **feature) - plain).max() > 1e-3, feature


@pytest.mark.parametrize("physics", ["fast", "reference"])
@pytest.mark.parametrize("drive", DRIVES)
def test_any_actuator_among_random_features_moves_as_in_plain_mujoco(drive, physics):
    rng, parts = np.random.default_rng([list(DRIVES).index(drive), physics == "fast"]), {}
    for index in rng.permutation(len(FEATURES))[:5]:
        parts |= FEATURES[index] if parts.keys().isdisjoint(FEATURES[index]) else {}
    assert_moves_like_plain_mujoco(drive, physics, **parts)


@pytest.mark.parametrize(
    ("drive", "joint", "settings", "expected"),
    [
        (SERVO, 'damping="2"', {}, {"kp": 40, "kd": 1, "joint_damping": 2, "max_torque": None}),
        ('position kp="40"', 'damping="2"', {}, {"kd": 2, "joint_damping": 0}),
        ('position kp="10" gear="2" damping="0.25"', 'damping="2"', {}, {"kp": 40, "kd": 3}),
        ('position kp="40" damping="1"', 'damping="2"', {"kd": 0.5}, {"kd": 0.5, "joint_damping": 0}),
        ('position kp="10" kv="1" gear="2"', "", {"kp": 25, "kd": 3}, {"kp": 25, "kd": 3}),
        (SERVO + ' timeconst="0.03" delay="0.01" nsample="8"', "", {}, {"time_constant": 0.03, "delay": 0.01}),
        ('motor gear="-4" ctrlrange="-1 3"', 'actuatorfrcrange="-9 9"', {}, {"torque_range": [-9, 4], "max_torque": 4}),
        (SERVO + ' ctrlrange="-1.5 4"', "", {}, {"low": -1.5, "high": 2.9}),
        ('position kp="10" gear="-2" ctrlrange="-2 3"', "", {}, {"low": -1.5, "high": 1}),
        (SERVO + ' inheritrange="0.5"', "", {}, {"low": -1.45, "high": 1.45}),
        (SERVO + ' ctrlrange="-4 5"', 'limited="false"', {}, {"low": -4, "high": 5}),
        ('motor ctrlrange="-0.1 0.1"', "", {}, {"low": -2.9, "high": 2.9}),
    ],
)
def test_the_spec_has_the_servos_as_the_joints_feel_them(drive, joint, settings, expected):
    spec = env_for(dog(drive, joint), **settings).spec
    facts = json.loads(json.dumps(spec.deployment, allow_nan=False)) | spec.action.model_dump()
    assert {name: list(facts[name]) for name in expected} == {name: [value] * 8 for name, value in expected.items()}


def test_a_damping_ratio_holds_at_another_stiffness():
    soft, stiff = (Walker(GO1, config_for(dog('position kp="10" dampratio="1"'), kp=kp)).servos for kp in (None, 40))
    assert soft.kd.min() > 0 and stiff.kd == pytest.approx(2 * soft.kd)


def test_actuators_that_the_file_turns_off_are_left_out():
    spare = '<option actuatorgroupdisable="2"/><actuator><motor joint="hip_a" group="2"/></actuator>'
    assert env_for(dog(more=spare)).spec.deployment["kp"] == [40] * 8


@pytest.mark.parametrize("physics", ["fast", slow("reference")])
@pytest.mark.parametrize(
    ("drive", "joint", "option"),
    [
        ('position kp="40"', 'damping="6" armature="0.001"', '<option><flag eulerdamp="disable"/></option>'),
        ('position kp="40" damping="6"', 'armature="0"', '<option><flag eulerdamp="disable"/></option>'),
        ('position kp="40"', 'damping="6" armature="0.001"', '<option integrator="RK4" timestep="0.02"/>'),
        ('position kp="40" kv="5"', 'armature="0"', '<option integrator="discrete"/>'),
        ('position kp="400"', 'armature="0" damping="0.1"', '<option timestep="0.001"/>'),
        (SERVO, 'stiffness="2000" springref="0" ref="0" armature="0.001"', '<option timestep="0.001"/>'),
        (
            SERVO,
            "",
            '<option><flag refsafe="disable" sleep="enable"/></option><default><geom solref="0.005 1"/></default>',
        ),
        ('general gainprm="40" biastype="affine" biasprm="0 -40 -1" dyntype="filter" dynprm="0.003"', "", ""),
    ],
)
def test_a_robot_comes_to_rest_whatever_the_files_integrator(drive, joint, option, physics):
    env = env_for(dog(drive, joint, more=option, angles=HOME * ("stiffness" not in joint)), physics=physics)
    for step in range(60):
        simulate(env, env.walker.home[None] + 0.02 * (step < 5))
    assert np.abs(env.simulator.qvel).max() < 0.5 and env.simulator.qpos[0, 2] > 0.25


@pytest.mark.parametrize(
    ("parts", "varied"),
    [
        ({"drive": 'position kp="40"', "joint": 'damping="1"'}, "kd"),
        ({"drive": 'position kp="40" damping="1"'}, "kd"),
        ({"drive": 'position kp="10" kv="0.2" gear="2"'}, "kp"),
        ({"more": '<option><flag override="enable"/></option>'}, "friction"),
        ({"world": '<geom type="box" size="2 2 0.1" pos="0 0 -0.1" priority="2"/>'}, "friction"),
    ],
)
def test_randomisation_reaches_what_the_file_has_in_its_place(parts, varied):
    fixed = dict.fromkeys(("friction", "base_mass", "kp", "kd"), (1, 1)) | {"push_speed": 0}
    env = env_for(dog(**parts), 2, randomize=fixed | {varied: (0.05, 1)})
    env.simulator.engine._state[1] = env.simulator.engine._state[0]
    for step in range(15):
        simulate(env, HOME + 0.3 * np.sin([[step], [step]]))
    assert np.ptp(env.simulator.qpos, axis=0).max() > 1e-3


def test_the_bases_mass_includes_bodies_that_are_fixed_to_it():
    env = env_for(dog(inside='<body><geom size="0.02" mass="3"/></body>'), randomize={"base_mass": (2, 2)})
    assert env.simulator.engine._batch.expand("body_mass").sum() == pytest.approx(2 * (4 + 3) + 4 * 0.65)


def test_friction_is_varied_around_the_files_own_even_on_an_added_floor():
    env = env_for(dog(foot='friction="0.2"', world=""), 64, randomize={})
    drawn = privileged(env, env.reset(0), "variation")[:, 0]
    assert (drawn.min(), drawn.max()) == pytest.approx((0.1, 0.24), abs=0.01)
    geoms = [env.simulator.model.geom(name).id for name in ("foot_a", "floor")]
    assert_allclose(env.simulator.engine._batch.expand("geom_friction")[:, geoms, 0].max(axis=1), drawn, rtol=1e-6)


def test_the_files_defaults_do_not_reach_what_is_added():
    defaults = '<default><geom euler="1 0 0"/><general dyntype="filter" gear="3" armature="9"/></default>'
    env = env_for(dog(drive="", world="", more=defaults))
    assert not env.simulator.model.na and not env.simulator.model.actuator_armature.any()
    assert privileged(env, hold(env), "contacts").all()


def test_gravity_is_observed_as_the_file_has_it():
    env = env_for(dog(more='<option gravity="2.8 0 -9.6"/>'), noise=0, history=1)
    assert_allclose(env.reset(0).obs["actor"][0, env.layout["actor"]["gravity"]], [0.28, 0, -0.96], atol=1e-6)


def test_the_robot_starts_where_the_file_puts_it():
    env = env_for(dog().replace("0 0 0.3 1 0 0 0", "2 3 0.3 0.6 0 0 0.8"))
    assert_allclose(env.simulator.qpos[0, [0, 1, 3, 4, 5, 6]], [2, 3, 0.6, 0, 0, 0.8])


HILL = '<asset><hfield name="h" nrow="2" ncol="2" elevation="0 1 0 1" size="2 2 0.2 0.1"/></asset>'
CUBE = " ".join(f"{x} {y} {z}" for x in (-1, 1) for y in (-1, 1) for z in (0, 0.15))
BALL = '<body pos="1 1 0.1"><freejoint/><geom size="0.1"/></body>'


@pytest.mark.parametrize("physics", ["fast", slow("reference")])
@pytest.mark.parametrize(
    ("parts", "ground"),
    [
        ({"world": PLANE + '<geom type="box" size="1 1 0.1" pos="0 0 0.1" rgba="0 0 0 0" group="4"/>'}, 0.2),
        ({"world": '<geom name="floor" type="box" size="1 1 0.1" pos="0 0 -0.5"/>'}, -0.4),
        ({"world": '<geom type="box" size="1 1 0.1" euler="0 0.15 0"/>'}, 0.1),
        ({"world": '<geom type="hfield" hfield="h" pos="0 0 -0.3"/>', "more": HILL}, -0.2),
        ({"world": '<geom type="mesh" mesh="m"/>', "more": f'<asset><mesh name="m" vertex="{CUBE}"/></asset>'}, 0.15),
        ({"world": PLANE + '<geom type="box" size="1 1 0.01" pos="0 0 0.6"/>'}, 0),
        ({"world": PLANE + '<geom type="box" size="1 1 0.1" contype="0" conaffinity="0"/>'}, 0),
        ({"after": BALL, "angles": [*HOME, 1, 1, 0.1, 1, 0, 0, 0]}, 0),
    ],
)
def test_a_robot_stands_on_scenery_and_its_heights_are_measured_from_it(parts, ground, physics):
    env = env_for(dog(**parts), 2, physics=physics)
    assert_allclose(env.state().foot_heights.amin(1), 0, atol=0.05)
    step = hold(env)
    assert privileged(env, step, "contacts").all() and env.memory["age"].tolist() == [40, 40]
    assert_allclose(privileged(env, step, "height"), HEIGHT, atol=0.02)
    assert_allclose(env.simulator.qpos[:, 2], ground + HEIGHT, atol=0.025)


def limb(place):
    """Two links, as long as a leg's."""
    link = '<joint/><geom type="capsule" size="0.01" fromto="0 0 0 0 0 -0.15"/>'
    return f'<body pos="{place}">{link}<body pos="0 0 -0.15">{link}</body></body>'


@pytest.mark.parametrize(
    "parts",
    [
        {"angles": [0.5, -1, 0.5, -1, 0.8, -1.6, 0.8, -1.6]},
        {"angles": [1.3, -2.6, 1.3, -2.6, 0.2, -0.4, 0.2, -0.4]},
        {"angles": [-1.5, 0, 0.5, -1, 0.5, -1, 0.5, -1]},  # a lifted paw
        {"drive": "", "inside": limb("-0.3 0 0"), "angles": [*HOME, 0.8, 0]},  # a tail
        {"drive": "", "inside": limb("0 0.1 0.3") + limb("0 -0.1 0.3"), "angles": [*HOME, 0, 0, 0, 0]},  # arms
    ],
)
def test_a_quadruped_has_four_feet_in_any_pose(parts):
    walker = Walker(GO1, config_for(dog(**parts)))
    model = walker.model("reference")
    assert [model.body(body).name for body in walker.feet.bodies] == [f"shin_{leg}" for leg in LEGS]
    assert walker.feet.phases.tolist() == [0.5, 0, 0, 0.5]


def test_toes_that_are_fixed_to_one_leg_are_one_foot():
    toes = "".join(f'<body pos="0 {y} -0.16"><geom size="0.02"/></body>' for y in (-0.02, 0.02))
    feet = Walker(GO1, config_for(dog().replace('<geom name="foot', toes + '<geom name="foot'))).feet
    assert feet.radii.shape == (4, 2)


@pytest.mark.parametrize("name", ["dog.mjcf", "DOG.XML", "dog", "my dög.xml.txt"])
def test_a_scene_of_any_name_finds_what_it_includes(name):
    Path("robot").mkdir()
    Path("robot/body.xml").write_text(dog(world=""))
    scene = f'<mujoco><include file="body.xml"/><worldbody>{PLANE}</worldbody></mujoco>'
    assert len(Walker(GO1, config_for(scene, f"robot/{name}")).joints) == 8


def actuator(element):
    return {"more": f"<actuator>{element}</actuator>"}


DENTED = 'vertex="0 0 0 1 0 0 0 1 0 0 0 1 .1 .1 .1" face="0 2 1 0 1 3 0 3 2 1 2 4 2 3 4 3 1 4"'


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"drive": 'intvelocity actrange="-2 2"'}, "on 'hip_a' integrates its control"),
        ({"drive": 'velocity ctrlrange="-2 2"'}, "<velocity> actuator with a ctrlrange"),
        ({"drive": "velocity", "joint": 'limited="false"'}, "joint with no range"),
        ({"drive": 'damper kv="1" ctrlrange="0 1"'}, "<damper>"),
        ({"drive": 'muscle lengthrange="0 1"'}, "is a muscle"),
        ({"drive": 'dcmotor motorconst="1" resistance="1"'}, "is a dcmotor"),
        ({"drive": 'pid kp="1" ki="1"'}, "pid with ki"),
        ({"drive": 'motor delay="0.01" nsample="5"'}, "dyntype or delay"),
        ({"drive": "cylinder"}, "dyntype or delay"),
        ({"drive": 'position gear="0"'}, "gear of zero"),
        ({"drive": 'position ctrlrange="0 1"'}, "knee_a at -1, outside its actuator's ctrlrange"),
        (actuator('<adhesion name="glue" body="shin_a" ctrlrange="0 1"/>'), "glue acts on a body"),
        (actuator('<motor joint="hip_a"/>'), "only one on its joint"),
        ({"after": TAIL.format('name="door"'), "angles": [*HOME, 0], **actuator('<motor joint="door"/>')}, "outside"),
        ({"more": '<option actuatorgroupdisable="0"/>'}, "actuatorgroupdisable"),
        ({"more": '<option><flag actuation="disable"/></option>'}, 'actuation="disable"'),
        ({"more": '<option gravity="0 -9.81 0"/>'}, "gravity is"),
        ({"more": '<equality><weld name="rig" body1="trunk"/></equality>'}, "rig ties the robot to the world"),
        ({"foot": 'condim="1" priority="1"'}, "no friction"),
        ({"world": PLANE + '<geom name="post" type="box" size="0.03 0.03 2" pos="0.1 0 0"/>'}, "inside .* post"),
        ({"world": PLANE + '<geom name="stool" type="box" size="0.05 0.05 0.27" pos="0.08 0 0"/>'}, "inside .* stool"),
        ({"world": '<geom type="mesh" mesh="m"/>', "more": f'<asset><mesh name="m" {DENTED}/></asset>'}, "not convex"),
        ({"inside": '<geom size="0.01" pos="1 0 0" mass="20"/>'}, "centre of mass is far from the feet"),
    ],
)
def test_what_cannot_be_simulated_is_refused_by_name(parts, message):
    with pytest.raises(hotlap.ConfigError, match=message):
        Walker(GO1, config_for(dog(**parts)))


def test_a_base_that_is_not_upright_is_refused():
    with pytest.raises(hotlap.ConfigError, match="must have \\+z up"):
        Walker(GO1, config_for(dog().replace("0.3 1 0 0 0", "0.3 1 1 0 0")))


@pytest.mark.parametrize("name", ["Home", "home_pose", "standing"])
def test_the_standing_keyframe_need_not_be_the_first(name):
    lying = f'<key name="lying" qpos="0 0 0.1 1 0 0 0 {"1.4 -2.8 " * 4}"/>'
    text = dog().replace('<key name="home"', f'{lying}<key name="{name}"')
    assert_allclose(Walker(GO1, config_for(text)).home, HOME)
