"""`hotlap check`: try a target with random actions, and report what would spoil training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotlap.envs.findings import Findings, Recording, unbounded_actions, unread_masks
from hotlap.envs.probe import Probe
from hotlap.envs.rsl_rl import RslRlEnv
from hotlap.envs.spec import ContinuousAction, Spec
from hotlap.errors import ConfigError
from hotlap.nn.config import ModelConfig
from hotlap.nn.policies import build_policy
from hotlap.run.configuring import configure

ENVS = 2
COMPARED_STEPS = 50
MIN_STEPS, MIN_SECONDS = 1000, 3.0  # whichever comes first
MAX_STEPS, MAX_SECONDS = 30_000, 8.0  # while waiting for an episode to end


@dataclass(frozen=True)
class Report:
    description: list[str]
    findings: Findings

    def __str__(self) -> str:
        problems = [f"\n{number}. {each.problem}\n   Fix: {each.fix}" for number, each in enumerate(self.findings, 1)]
        verdict = f"\n{len(problems)} problem{'s' * (len(problems) != 1)} found." if problems else "No problems found."
        return "\n".join([*self.description, *problems, verdict])


def check_target(target: object, settings: Mapping[str, Any]) -> Report:
    config, source, modules, _ = configure(target, settings)
    findings, description = Findings(), []
    recordings: list[Recording] = []
    # New environments each time, as some take their seed only once.
    for seed in (config.seed, config.seed, config.seed + 1000):
        probe = None
        try:
            with source.opened(config.env, ENVS) as env:
                model = config.model.resolved(env.spec)
                if not recordings and config.algo.design.kind != "value":  # SAC and DQN refuse some spaces
                    build_policy(env.spec, config.model, config.algo.design, 0, modules.encoder)
                probe = Probe(env, seed, findings)
                probe.run(COMPARED_STEPS, MIN_SECONDS, record=True)
                if not recordings:
                    unbounded_actions(env, findings)
                    probe.run(MIN_STEPS, MIN_SECONDS)
                    probe.wait_for_an_end(MAX_STEPS, MAX_SECONDS)
                    unread_masks(env, probe.masked, findings)
                    description = [*_describe(env.spec, model, probe.masked), probe.summary()]
                recordings.append(probe.recorded)
        except Exception as error:
            if probe is None and isinstance(error, ConfigError):  # a mistake in the call
                raise
            findings.failure(error, probe.steps if probe else 0)
            return Report(description, findings)
        if isinstance(env, RslRlEnv):  # its protocol has no seed, and Isaac Sim can't be started twice
            return Report(description, findings)
    findings.compare_seeds(env, *recordings)
    return Report(description, findings)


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
