"""What `hotlap profile` found, and which settings would help."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hotlap.config.run_config import RunConfig

STAGES = {
    "env": "stepping the environment",
    "encode": "making its observations",
    "transfer": "copies between host and device",
    "forward": "the network, while acting",
    "select": "sampling and guarding actions",
    "store": "keeping rollouts and replay",
    "update": "learning",
}
WAYS = {"one_env": "One environment, eager", "eager": "Batched, eager", "compiled": "Batched, compiled"}
WORTH_COMPILING, WORTH_OVERLAPPING = 1.15, 0.25


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What `hotlap.profile` measured. Printing it gives the table of `hotlap profile`."""

    settings: dict[str, Any]
    """The settings that matter most for speed, with every `auto` resolved."""
    steps: int
    """The steps that were measured."""
    wall_seconds: float
    """How long those steps took."""
    compile_seconds: float
    """How long compiling took, which is part of no other time."""
    left_to_inductor: dict[str, str]
    """The steps that generated kernels don't cover, such as `acting`, each with the operation that is the cause."""
    stages: dict[str, float]
    """The seconds spent in `env`, `encode`, `transfer`, `forward`, `select`, `store` and `update`."""
    bottleneck: str
    """The stage that took longest."""
    advice: list[str]
    """Sentences that name the settings which would help."""
    steps_per_second: dict[str, float]
    """The speed of training, for `eager` and, unless `compile="off"`, for `compiled`."""
    collected_per_second: dict[str, float]
    """The speed of collecting alone in those ways, and with a single environment as `one_env`."""

    def __str__(self) -> str:
        lines = [" ".join(f"{key}={value}" for key, value in self.settings.items()), ""]
        lines.append(f"{'Stage':<10}{'Seconds':>8}{'Share':>7}{'us/step':>9}")
        for name, seconds in (self.stages | {"wall time": self.wall_seconds}).items():
            share, each = seconds / self.wall_seconds, 1e6 * seconds / max(self.steps, 1)
            lines.append(f"{name:<10}{seconds:>8.2f}{share:>7.0%}{each:>9.1f}  {STAGES.get(name, '')}".rstrip())
        lines += ["", f"{'Steps per second':<24}{'Collecting':>11}{'Training':>11}"]
        for way, title in WAYS.items():
            if way in self.collected_per_second:
                rates = (self.collected_per_second[way], self.steps_per_second.get(way))
                lines.append(f"{title:<24}" + "".join(f"{rate:>11,.0f}" for rate in rates if rate is not None))
        if self.compile_seconds:
            lines.append(f"Compiling took {self.compile_seconds:.1f} s, which is in none of these figures.")
        lines += [
            f"The step for {step} went to Inductor, as generated kernels don't cover {cause}."
            for step, cause in self.left_to_inductor.items()
        ]
        lines += ["", f"The bottleneck is {self.bottleneck}: {STAGES[self.bottleneck]}."]
        return "\n".join([*lines, *(f"- {each}" for each in self.advice)])


def advise(stages: Mapping[str, float], steps_per_second: Mapping[str, float], config: RunConfig) -> list[str]:
    """Return advice on the slowest stage, on compiling, and on overlapping collecting with learning."""
    bottleneck, learning = max(stages, key=stages.__getitem__), stages["update"] / sum(stages.values())
    fewer = "algo.updates_per_step or algo.batch_size" if config.algo.needs.batch_size else "algo.epochs"
    smaller = "A smaller network (model.*)" + " or device=cuda" * (config.device == "cpu")
    advice = {
        "env": ["More workers=N step environments in parallel, up to the number of cores."],
        "encode": ["More workers=N make observations in parallel. Smaller observations help too."],
        "transfer": ["A larger num_envs makes fewer, larger copies. A small network may be faster with device=cpu."],
        "forward": ["A larger num_envs shares each pass among more environments.", f"{smaller} makes it cheaper."],
        "select": ["A larger num_envs shares each step's fixed cost among more environments."],
        "store": ["A larger num_envs or algo.horizon shares each rollout's fixed cost among more steps."],
        "update": [f"Lower {fewer}, if it still learns.", f"{smaller} makes each update cheaper."],
    }[bottleneck]
    gain = steps_per_second.get("compiled", 0.0) / max(steps_per_second["eager"], 1e-9)
    if config.compile == "off" and gain >= WORTH_COMPILING:
        mode = "kernels" if config.device == "cpu" else "default"
        advice.append(f"compile={mode} trains {gain:.1f} times as fast, once it has compiled.")
    if config.workers:
        advice.append(f"This was measured in one process. workers={config.workers} collects beside learning.")
    elif not config.offline and WORTH_OVERLAPPING <= learning <= 1 - WORTH_OVERLAPPING:
        advice.append(f"Learning takes {learning:.0%} of the time, so workers=1 would overlap it with collecting.")
    return advice
