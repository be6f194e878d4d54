"""Finding the teacher of an algorithm that imitates."""

from pathlib import Path

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.bc import Teacher
from hotlap.algos.parts.teachers import FunctionTeacher, PolicyTeacher
from hotlap.config.modules import Modules, names_code
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import Target
from hotlap.deploy.agent import require_masks
from hotlap.errors import ConfigError, pass_again, suggest
from hotlap.nn.policy import Policy


def find_teacher(
    config: RunConfig, target: Target, modules: Modules, previous: Policy | None, student: Policy, accel: Accelerator
) -> Teacher | None:
    """Return the teacher that `algo.teacher` names, or None if the labels are the moves of recorded games.

    `previous` is the policy of the stage before, if that is the teacher.
    """
    name = config.teacher
    if previous is not None:
        return _policy_teacher(previous, student, accel)
    if name is None and student.spec.recorded:
        return None
    if (name := name or next(iter(target.teachers), None)) is None:
        raise ConfigError("Imitation needs algo.teacher: a run folder, a function, or package.module:function.")
    if name in target.teachers:
        return FunctionTeacher(target.teachers[name], student)
    if names_code(name):
        if modules.teacher is None:
            raise ConfigError(pass_again("teacher", name, "algo.teacher"))
        return FunctionTeacher(modules.teacher, student)
    if target.teachers and not (target.inputs.find("algo.teacher", name) or Path(name).expanduser().is_dir()):
        raise ConfigError(f"algo.teacher={name} is neither a bot nor a run folder. {suggest(name, target.teachers)}")
    return _policy_teacher(target.inputs.checkpoint("algo.teacher", name).policy(modules.encoder), student, accel)


def _policy_teacher(policy: Policy, student: Policy, accel: Accelerator) -> Teacher:
    require_masks(policy.spec, student.spec.masked, "The teacher")
    return PolicyTeacher(policy.eval().requires_grad_(False), student, accel)
