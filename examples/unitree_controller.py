"""Walk a Unitree robot in plain MuJoCo, from nothing but the bundle of `hotlap export RUN --format unitree`.

`Controller` follows the rules of unitree_rl_lab's controller, and `Robot` stands in for the hardware. They need numpy,
PyYAML, onnxruntime and mujoco, and neither hotlap nor PyTorch.

Usage: python examples/unitree_controller.py BUNDLE ROBOT.xml [--delay 0.02] [--payload 2]
"""

import argparse
from collections import deque
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime
import yaml

# The motors in the order of Unitree's SDK, by their number: those of a quadruped, and those of the G1.
LEG = ["hip_pitch", "hip_roll", "hip_yaw", "knee", "ankle_pitch", "ankle_roll"]
ARM = ["shoulder_pitch", "shoulder_roll", "shoulder_yaw", "elbow", "wrist_roll", "wrist_pitch", "wrist_yaw"]
MOTORS = {
    12: [f"{leg}_{link}" for leg in ("FR", "FL", "RR", "RL") for link in ("hip", "thigh", "calf")],
    29: [f"{side}_{link}" for side in ("left", "right") for link in LEG]
    + ["waist_yaw", "waist_roll", "waist_pitch"]
    + [f"{side}_{link}" for side in ("left", "right") for link in ARM],
}
COMMAND_SECONDS = 4
MAX_TILT = 1.0  # Past this many radians, the controller lets the motors go limp.


class Controller:
    """Turns the robot's sensors into joint targets. What it takes and returns is in the order of the motors."""

    def __init__(self, bundle):
        self.config = config = yaml.safe_load(Path(bundle, "params/deploy.yaml").read_text(encoding="utf-8"))
        self.policy = onnxruntime.InferenceSession(Path(bundle, "exported/policy.onnx"))
        self.motor_of = np.array(config["joint_ids_map"])  # This is the motor of each of the policy's joints.
        self.home = self.by_motor(config["default_joint_pos"])
        ranges = config["commands"]["base_velocity"]["ranges"]
        self.command_range = np.transpose([ranges[axis] for axis in ("lin_vel_x", "lin_vel_y", "ang_vel_z")])

    def by_motor(self, values):
        return np.asarray(values)[np.argsort(self.motor_of)]

    def reset(self, sensors, command):
        self.phase, self.action = 0.0, np.zeros(len(self.motor_of))
        self.history = {}
        for name, term in self.config["observations"].items():
            frames = term["history_length"]
            self.history[name] = deque([self.measure(name, sensors, command)] * frames, maxlen=frames)

    def step(self, sensors, command):
        for name, frames in self.history.items():
            frames.append(self.measure(name, sensors, command))
        obs = np.concatenate([frame for frames in self.history.values() for frame in frames], dtype=np.float32)
        self.action = self.policy.run(["actions"], {"obs": obs[None]})[0][0]
        term = self.config["actions"]["JointPositionAction"]
        return self.by_motor(np.clip(self.action * term["scale"] + term["offset"], *np.transpose(term["clip"])))

    def measure(self, name, sensors, command):
        term, (orientation, gyroscope, angles, speeds) = self.config["observations"][name], sensors
        match name:
            case "base_ang_vel":
                values = gyroscope
            case "projected_gravity":
                values = in_base_frame(orientation, [0, 0, -1])
            case "joint_pos_rel":
                values = angles[self.motor_of] - self.config["default_joint_pos"]
            case "joint_vel_rel":
                values = speeds[self.motor_of]
            case "last_action":
                values = self.action
            case "velocity_commands":
                values = np.clip(command, *self.command_range)
            case "gait_phase":
                self.phase = (self.phase + self.config["step_dt"] / term["params"]["period"]) % 1
                values = [np.sin(2 * np.pi * self.phase), np.cos(2 * np.pi * self.phase)]
            case _:
                raise ValueError(f"The controller has no observation '{name}'.")
        return np.clip(values, *(term["clip"] or (-np.inf, np.inf))) * term["scale"]


class Robot:
    """An MJCF file on a floor, with a torque motor in place of each actuator."""

    def __init__(self, file, motors, timestep=0.002, damping=None, payload=0.0):
        spec, plane = mujoco.MjSpec.from_file(str(file)), mujoco.mjtGeom.mjGEOM_PLANE
        if not any(geom.type == plane for geom in spec.geoms):
            spec.worldbody.add_geom(type=plane, size=(0, 0, 1))
        self.model = model = spec.compile()
        self.data, self.floor = mujoco.MjData(model), list(model.geom_type).index(plane)
        joints = [model.joint(f"{name}_joint").id for name in motors]
        self.angles, self.speeds = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.actuators = [list(model.actuator_trnid[:, 0]).index(joint) for joint in joints]
        # The file's limits on torque stay. A position servo's ctrlrange is of angles, so that goes.
        model.actuator_ctrllimited[model.actuator_biasprm[:, 1] != 0] = False
        model.actuator_gainprm[:, 0], model.actuator_biasprm[:] = 1, 0
        model.opt.timestep = timestep
        if damping is not None:
            model.dof_damping[self.speeds] = damping
        model.body_mass[model.jnt_bodyid[0]] += payload
        mujoco.mj_setConst(model, self.data)

    def stand(self, pose):
        """Put the robot at rest in this pose, with its lowest point on the floor."""
        model, data = self.model, self.data
        mujoco.mj_resetData(model, data)
        data.qpos[2], data.qpos[self.angles] = 2, pose
        mujoco.mj_forward(model, data)
        own = np.flatnonzero(model.geom_bodyid)
        data.qpos[2] -= min(mujoco.mj_geomDistance(model, data, self.floor, geom, 3, None) for geom in own)
        self.standing_height = data.qpos[2]

    def sensors(self):
        """Return the base's quaternion and angular velocity, and the motors' angles and speeds."""
        qpos, qvel = self.data.qpos.copy(), self.data.qvel.copy()
        return qpos[3:7], qvel[3:6], qpos[self.angles], qvel[self.speeds]

    def step(self, targets, stiffness, damping):
        data = self.data
        data.ctrl[self.actuators] = stiffness * (targets - data.qpos[self.angles]) - damping * data.qvel[self.speeds]
        mujoco.mj_step(self.model, data)

    def velocity(self):
        """Return the true forward speed, sideways speed and yaw rate, which the controller never sees."""
        return np.append(in_base_frame(self.data.qpos[3:7], self.data.qvel[:3])[:2], self.data.qvel[5])

    def has_fallen(self):
        upright = in_base_frame(self.data.qpos[3:7], [0, 0, 1])[2]
        return upright < np.cos(MAX_TILT) or self.data.qpos[2] < self.standing_height / 2


def in_base_frame(orientation, vector):
    mujoco.mju_quat2Mat(rotation := np.empty(9), orientation)
    return vector @ rotation.reshape(3, 3)


def walk(controller, robot, seconds, delay, seed):
    """Follow random commands, and stand up again after a fall. Yield each step's command, velocity, and if it fell."""
    config, rng, timestep = controller.config, np.random.default_rng(seed), robot.model.opt.timestep
    gains, period, fallen = np.array([config["stiffness"], config["damping"]]), config["step_dt"], True
    for step in range(round(seconds / period)):
        if step % round(COMMAND_SECONDS / period) == 0:
            command = rng.uniform(*controller.command_range)
        if fallen:
            robot.stand(controller.home)
            controller.reset(robot.sensors(), command)
            under_way = deque([controller.home] * round(delay / timestep))
        targets = controller.step(robot.sensors(), command)
        for _ in range(round((step + 1) * period / timestep) - round(step * period / timestep)):
            under_way.append(targets)
            robot.step(under_way.popleft(), *gains)
        fallen = robot.has_fallen()
        yield command, robot.velocity(), fallen


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", help="the folder with exported/policy.onnx and params/deploy.yaml")
    parser.add_argument("robot", help="an MJCF file whose joints have Unitree's names")
    parser.add_argument("--seconds", type=float, default=60, help="how long to walk (default: 60)")
    parser.add_argument("--delay", type=float, default=0, help="seconds before a target reaches the motors")
    parser.add_argument("--payload", type=float, default=0, help="kilograms added to the base")
    parser.add_argument("--timestep", type=float, default=0.002, help="of the physics, in seconds (default: 0.002)")
    parser.add_argument("--damping", type=float, help="the joints' own, in place of the file's")
    parser.add_argument("--seed", type=int, default=0, help="of the commands")
    given = parser.parse_args()

    controller = Controller(given.bundle)
    period = controller.config["step_dt"]
    if not 0 < given.timestep <= period <= given.seconds or min(given.delay, given.payload, given.damping or 0) < 0:
        parser.error(f"Give 0 < timestep <= {period} <= seconds, and no negative delay, payload or damping.")
    robot = Robot(given.robot, MOTORS[len(controller.home)], given.timestep, given.damping, given.payload)
    steps = walk(controller, robot, given.seconds, given.delay, given.seed)
    commands, velocities, falls = map(np.array, zip(*steps, strict=True))
    errors = velocities - commands
    print(f"falls: {falls.sum()}")
    print(f"commanded speed: {np.linalg.norm(commands[:, :2], axis=1).mean():.3f} m/s")
    print(f"velocity error: {np.linalg.norm(errors[:, :2], axis=1).mean():.3f} m/s")
    print(f"yaw error: {np.abs(errors[:, 2]).mean():.3f} rad/s")


if __name__ == "__main__":
    main()
