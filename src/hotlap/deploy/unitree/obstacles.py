"""What keeps the controller from running a policy, and how to train one that it can run."""

from collections.abc import Iterator, Mapping
from typing import Any

from hotlap.deploy.unitree.motors import nearest_motors
from hotlap.deploy.unitree.parameters import GROUP, TERMS
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy


def require_deployable(policy: Policy) -> None:
    """Raise a ConfigError that lists every obstacle, so that one more training is enough to remove them all."""
    robot: Mapping[str, Any] = policy.spec.deployment
    if not {"joints", "observation_terms"} <= robot.keys():
        raise ConfigError(
            "The format 'unitree' is for a walking robot, such as go2-walk's, and this run records no joints or "
            "observation terms. Use the format 'onnx'."
        )
    if "gait_hz" not in robot:
        lacking = [name for name in robot["observation_terms"][GROUP] if name not in TERMS]
        reads = f" It reads what the controller lacks: {', '.join(lacking)}." if lacking else ""
        raise ConfigError(
            f"The format 'unitree' is for a robot that follows velocity commands, unlike this run's.{reads} "
            "Use the format 'onnx'."
        )
    obstacles = [*_in_motors(robot["joints"]), *_in_observations(robot, policy.actor_groups)]
    if policy.memories:
        obstacles.append("It has memory, and the controller keeps none. Train with model.memory=none and env.history.")
    if obstacles:
        raise ConfigError("\n- ".join(["Unitree's controller can't run this policy:", *obstacles]))


def _in_motors(joints: list[str]) -> Iterator[str]:
    motors = nearest_motors(joints)
    if unknown := [name for name in joints if name not in motors]:
        yield (
            f"Its joint '{unknown[0]}' is no motor of a Unitree quadruped or of the G1. In env.model, name the joints "
            f"as Unitree does, such as '{motors[0]}', or use the format 'onnx' with a controller of your own."
        )
    elif missing := [name for name in motors if name not in joints]:
        yield f"It would leave motors without a target: {', '.join(missing)}. Give each an actuator in env.model."


def _in_observations(robot: Mapping[str, Any], groups: tuple[str, ...]) -> Iterator[str]:
    for group in groups:
        if group != GROUP:
            yield (
                f"It reads the group '{group}' ({', '.join(robot['observation_terms'].get(group, ()))}), which only "
                f"the simulator has. Train with model.actor_groups={GROUP}, or distil it into a student that does."
            )
    for name in robot["observation_terms"][GROUP] if GROUP in groups else ():
        if name in robot.get("own_terms", ()):
            yield f"It reads '{name}', a term of your own, which the controller lacks. {_without(name)}"
        elif name == "velocity":
            yield "It reads 'velocity', which the robot doesn't measure. Train with env.observe_velocity=false."
        elif name == "gait_clock" and robot.get("clock_stops", True):
            yield (
                "Its 'gait_clock' stops while the robot stands, and the controller's never does. Train with "
                "env.clock_stops=false."
            )
        elif name not in TERMS:
            yield f"It reads '{name}', which the controller lacks. {_without(name)}"


def _without(term: str) -> str:
    return f"Train with env.observations.{term}=null."
