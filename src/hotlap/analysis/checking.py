"""`hotlap check`: try a target with random actions, and report what would spoil training."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from hotlap.analysis.deadline import Deadline, Overdue
from hotlap.analysis.one_run import target_of_one_run
from hotlap.config.configuring import configure
from hotlap.config.run_config import NO_TARGET
from hotlap.envs.adapters.rsl_rl import RslRlEnv
from hotlap.envs.checks.findings import Finding, Findings, Recording, unbounded_actions
from hotlap.envs.checks.first_steps import FirstSteps
from hotlap.envs.checks.probe import Probe
from hotlap.envs.goals.opening import opened_for_goals
from hotlap.envs.spec import ContinuousAction, Spec
from hotlap.errors import ConfigError
from hotlap.nn.config import ModelConfig
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy
from hotlap.settings import Real, Settings, validate
from hotlap.store.folder import PathLike
from hotlap.training.recorded import check_data

ENVS = 2
COMPARED_STEPS = 50
MIN_STEPS, MIN_SECONDS = 1000, 3.0  # whichever comes first
MAX_STEPS, MAX_SECONDS = 30_000, 8.0  # while waiting for an episode to end


@dataclass(frozen=True)
class CheckReport:
    """What `hotlap.check` found. Printing it gives the output of `hotlap check`."""

    description: list[str]
    """Lines that say how hotlap reads the observations and actions, and how the random episodes went."""
    findings: list[Finding]
    """What would spoil training, which is nothing if the list is empty. Each has the texts `problem` and `fix`."""

    def __str__(self) -> str:
        problems = [f"\n{number}. {each.problem}\n   Fix: {each.fix}" for number, each in enumerate(self.findings, 1)]
        verdict = f"\n{len(problems)} problem{'s' * (len(problems) != 1)} found." if problems else "No problems found."
        return "\n".join([*self.description, *problems, verdict])


class Limits(Settings):
    """The setting that only `check` takes."""

    timeout: Real = Field(default=60, gt=0, le=1e6)


def check(target: PathLike | Callable[..., object] | None = None, **settings: Any) -> CheckReport:
    """Try an environment with random actions, and find what would spoil training.

    Args:
        target: The environment, as in `train`. Any `data` is checked against it, or alone if there is none.
        **settings: The run's settings, as in `train`, and `timeout`: the seconds that making, resetting, stepping or
            closing the environment may take (60). A call that takes longer is interrupted and reported. One that
            can't be interrupted, as outside the main thread, ends the process 15 seconds later.

    Returns:
        A report, whose `findings` are empty if all is well.
    """
    return check_target(target, settings)


def check_target(target: object, settings: Mapping[str, Any]) -> CheckReport:
    """Do the work of `check`, with the settings in a dict, as the command line has them."""
    target = target_of_one_run("check", target, settings)
    limits = validate(Limits, {key: value for key, value in settings.items() if key == "timeout"})
    others = {key: value for key, value in settings.items() if key != "timeout"}
    description, findings, deadline = list[str](), Findings(), Deadline(limits.timeout)
    with suppress(Overdue), deadline:
        _check(target, others, description, findings, deadline)
    if deadline.missed is not None:
        call, place = deadline.missed
        findings.add(
            "deadline",
            f"{call} did not finish within {deadline.seconds:g} s ({place}).",
            "Look there for an endless loop, or a wait that nothing answers. If it is only slow, give timeout=SECONDS.",
        )
    return CheckReport(description, list(findings))


def _check(
    target: object, settings: Mapping[str, Any], description: list[str], findings: Findings, deadline: Deadline
) -> None:
    """Add to `description` and `findings` in place, so that they keep what was found before a deadline passed."""
    deadline.begin("Importing it")
    config, source, modules, _ = configure(target, settings)
    if config.data:
        deadline.begin("Reading the data")
        description.append(check_data(config, source))
    if source.name == NO_TARGET:
        return
    open_some = partial(source.opened, config.env)
    open_some = partial(opened_for_goals, open_some) if config.algo.needs.goals else open_some
    recordings: list[Recording] = []
    # Two passes with one seed and a third with another show if the seed has an effect. Each makes new environments,
    # as some take their seed only once.
    for seed in (config.seed, config.seed, config.seed + 1000):
        probe = None
        try:
            deadline.begin("Making it")
            with open_some(ENVS) as env, ExitStack() as at_the_end:
                at_the_end.callback(deadline.begin, "Closing it")
                model = config.model.resolved(env.spec)
                if not recordings and config.algo.networks != Networks():  # the other heads refuse some spaces
                    build_policy(env.spec, config.model, config.algo.networks, 0, modules.encoder)
                groups = (*(model.actor_groups or ()), *(model.critic_groups or ()))
                first_steps = FirstSteps(env, groups, model.cnn.groups or ())
                probe = Probe(env, seed, findings, first_steps, deadline.begin)
                probe.run(COMPARED_STEPS, MIN_SECONDS, record=True)
                if not recordings:
                    unbounded_actions(env, findings)
                    probe.run(MIN_STEPS, MIN_SECONDS)
                    probe.wait_for_an_end(MAX_STEPS, MAX_SECONDS)
                    for fault in first_steps.faults():
                        findings.add(fault, *fault)
                    description.extend([*_describe(env.spec, model, probe.masked), probe.summary()])
                recordings.append(probe.recorded)
        except Exception as error:
            if probe is None and isinstance(error, ConfigError):  # a mistake in the call
                raise
            findings.failure(error, probe.steps if probe else 0)
            return
        if isinstance(env, RslRlEnv):  # its protocol has no seed, and Isaac Sim can't be started twice
            return
    findings.compare_seeds(env, *recordings)


def _describe(spec: Spec, model: ModelConfig, masked: bool) -> list[str]:
    lines = []
    for name, group in spec.observations.items():
        reading = "an image" if name in (model.cnn.groups or ()) else "classes" if group.classes else "numbers"
        reading = "a set" if name in (model.sets.groups or ()) and len(group.shape) == 2 else reading
        reading = "planes" if name in model.resnet.groups else reading
        readers = " and ".join(each for each in ("actor", "critic") if name in getattr(model, f"{each}_groups"))
        use = f"read as {reading} by the {readers}" if readers else "not read"
        lines.append(f"Observation '{name}': {group.dtype} {group.shape}, {use}")
    for name, part in spec.action_parts.items():
        if isinstance(part, ContinuousAction):
            lines.append(f"Action '{name}': continuous {part.shape}")
        else:
            lines.append(f"Action '{name}': {np.ravel(part.classes).tolist()} classes{', masked' * masked}")
    return lines
