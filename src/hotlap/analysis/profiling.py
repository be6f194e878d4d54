"""`hotlap profile`: where a run's time goes, measured on its real collector and learner."""

import copy
import json
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.compiler import Compiler
from hotlap.accel.hardware import using_threads
from hotlap.analysis.one_run import target_of_one_run
from hotlap.analysis.profile_report import STAGES, Profile, advise
from hotlap.analysis.stopwatch import Stopwatch
from hotlap.collect.fused import FusedCollector
from hotlap.collect.turns import make_collector
from hotlap.config.configuring import configure
from hotlap.config.modules import Modules
from hotlap.config.pinning import repeated_inputs
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import Target
from hotlap.envs.protocol import Env, Step
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError
from hotlap.evaluation.opponents import Opponent
from hotlap.nn.policy import Policy
from hotlap.store.files import prepare_output, written_atomically
from hotlap.store.folder import PathLike
from hotlap.training.assembly import assemble, initial_policy, untrained_teacher
from hotlap.training.loop import Loop
from hotlap.training.recorded import Preloading

# Compiled code does these stages at once. Each is divided among its parts as their times are without compiling.
ACTING, ROLLING_OUT = "forward and select", "env, forward and select"
FUSED = {ACTING: ("forward", "select"), ROLLING_OUT: ("env", "forward", "select")}
ONE_ENV_HORIZON = 32


@dataclass(frozen=True)
class Pass:
    """The measurements of one way of running."""

    config: RunConfig
    policy: Policy
    stopwatch: Stopwatch
    steps: int
    seconds: float
    collecting_seconds: float
    compiler: Compiler


def profile(
    target: PathLike | Callable[..., object] | None = None,
    *,
    seconds: float = 4.0,
    trace: PathLike | None = None,
    **settings: Any,
) -> Profile:
    """Train for a few seconds, saving nothing, and find where the time goes and what would help.

    Args:
        target: What to train on, as in `train`.
        seconds: How long to measure each way of running, eager and compiled. `compile="off"` leaves out the second.
        trace: A file to write a Chrome trace to.
        **settings: The run's settings, as in `train`.

    Returns:
        The measurements. Printing them gives the table of `hotlap profile`.
    """
    return profile_target(target, settings, seconds, trace)


def profile_target(target: object, settings: Mapping[str, Any], seconds: float, trace: PathLike | None) -> Profile:
    """Do the work of `profile`, with the settings in a dict, as the command line has them."""
    if not (isinstance(seconds, numbers.Real) and math.isfinite(seconds) and seconds > 0):
        raise ConfigError(f"seconds must be a positive number, not {seconds!r}.")
    trace = None if trace is None else Path(trace).expanduser()
    target = target_of_one_run("profile", target, settings)
    given, source, modules, _ = configure(target, settings)
    source.inputs = repeated_inputs(target, settings)
    if trace is not None:
        prepare_output(trace)
    algo = given.algo.without_warmup()
    config = given.model_copy(update={"algo": algo, "workers": 0, "eval_every": None, "eval_env": None})

    configured = _measure(config, source, modules, seconds)
    passes = {"eager" if configured.config.compile == "off" else "compiled": configured}
    if given.compile != "off":
        mode = "kernels" if configured.config.device == "cpu" else "default"
        name, mode = ("compiled", mode) if "eager" in passes else ("eager", "off")
        passes[name] = _measure(configured.config.model_copy(update={"compile": mode}), source, modules, seconds)
    collection = {name: each.steps / each.collecting_seconds for name, each in passes.items()}
    if not given.offline and (alone := _rate_of_one_env(passes["eager"], source, modules, seconds / 2)) is not None:
        collection["one_env"] = alone
    if trace is not None:
        with written_atomically(trace) as draft:
            draft.write_text(json.dumps(configured.stopwatch.chrome_trace()))

    stages = _stages(configured.stopwatch.seconds, passes["eager"].stopwatch.seconds)
    training = {name: each.steps / each.seconds for name, each in passes.items()}
    compiler = passes.get("compiled", configured).compiler
    return Profile(
        settings=configured.config.model_dump(
            include={"target", "num_envs", "device", "precision", "compile", "threads"}
        ),
        steps=configured.steps,
        wall_seconds=configured.seconds,
        compile_seconds=compiler.seconds,
        left_to_inductor=compiler.left_to_inductor,
        stages=stages,
        bottleneck=max(stages, key=stages.__getitem__),
        advice=advise(stages, training, configured.config.model_copy(update={"workers": given.workers})),
        steps_per_second=training,
        collected_per_second=collection,
    )


def _measure(config: RunConfig, target: Target, modules: Modules, seconds: float) -> Pass:
    """Train for `seconds`, in whole iterations, after one that is not counted."""
    start, teacher = initial_policy(config, modules), untrained_teacher(config, target, modules)
    with assemble(config, target, modules, start, teacher) as loop:
        stopwatch = _instrumented(loop)
        loop.algorithm.run_iteration(loop.source.next(), 0.0)
        stopwatch.clear()
        started, steps, collecting = stopwatch.now(), 0, 0.0
        while (before := stopwatch.now()) < started + seconds or not collecting:
            batch = loop.source.next()
            steps, collecting = steps + batch.steps, collecting + stopwatch.now() - before
            loop.algorithm.run_iteration(batch, 0.0)
        return Pass(loop.config, loop.algorithm.policy, stopwatch, steps, before - started, collecting, loop.compiler)


def _instrumented(loop: Loop) -> Stopwatch:
    """Return a stopwatch that times each stage of the loop from now on."""
    collector: Any = loop.source.inner if isinstance(loop.source, Preloading) else loop.source
    stopwatch, eager = Stopwatch(loop.config.device, loop.compiler), loop.config.compile == "off"
    if not loop.config.offline:
        _watch_env(stopwatch, collector.env, loop.config.device)
    stopwatch.watch("transfer", collector, "to_device", "to_host", "_obs_at")
    stopwatch.watch("select" if eager else ACTING, collector.actor, "act")
    stopwatch.watch(ROLLING_OUT, collector if isinstance(collector, FusedCollector) else None, "_fill_rollout")
    stopwatch.watch("forward", collector.actor if eager else None, "forward")
    stopwatch.watch("store", collector, "next")  # what is left of collecting
    stopwatch.watch("store", getattr(loop.algorithm, "replay", None), "add")
    stopwatch.watch("update", loop.algorithm, "run_iteration")
    return stopwatch


def _watch_env(stopwatch: Stopwatch, env: Env, device: str) -> None:
    stopwatch.watch("env", env, "step")
    stopwatch.watch("encode", env, "_observe", "_observe_all", "_show")
    for layer in getattr(env, "wrapped", ()):
        while isinstance(layer, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            if isinstance(layer, gymnasium.ObservationWrapper | gymnasium.vector.VectorObservationWrapper):
                stopwatch.watch("encode", layer, "observation", "observations")
            layer = layer.env
    if isinstance(env, Tables):
        stopwatch.watch("forward", env.network, "moves")
    elif device != "cpu":  # storing an observation would move it too

        def moved(step: Step) -> Step:
            return replace(step, obs={name: values.to(device) for name, values in step.obs.items()})

        take_step, move = env.step, stopwatch.timed("transfer", moved)
        vars(env)["step"] = lambda action: move(take_step(action))


def _stages(measured: Mapping[str, float], eager: Mapping[str, float]) -> dict[str, float]:
    """Return each stage's seconds, with those of the fused ones divided up."""
    stages = {name: measured.get(name, 0.0) for name in STAGES}
    for whole, parts in FUSED.items():
        for name in parts:
            stages[name] += measured.get(whole, 0.0) * eager[name] / (sum(eager[each] for each in parts) or 1)
    return stages


def _rate_of_one_env(eager: Pass, target: Target, modules: Modules, seconds: float) -> float | None:
    """Return the steps per second of eager collection in one environment, or None if it only comes as a batch."""
    config, policy, opponent = (
        eager.config,
        copy.deepcopy(eager.policy),
        Opponent(eager.config.opponent, modules.encoder, league=eager.config.league),
    )
    with target.opened(config.env, 1, opponent=opponent) as env, using_threads(int(config.threads)):
        if env.spec.num_envs > 1:
            return None
        policy.spec, accel = env.spec, Accelerator(config.device, config.precision)
        collector = make_collector(env, policy, ONE_ENV_HORIZON, accel, config.seed)
        now = Stopwatch(config.device, accel.compile).now
        collector.next()
        started, steps = now(), 0
        while now() < started + seconds or not steps:
            steps += collector.next().steps
        return steps / (now() - started)
