"""The fused collector, beside the ordinary one on the same `TensorEnv`."""

from contextlib import nullcontext
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from helpers import TINY, read_metrics, slow
from test_cuda_graphs import listing, require_capturable
from test_tensor_env import Chase, Gears, sized, variant
from torch.testing import assert_close

import hotlap
from hotlap import ConfigError, Group, GuardError, ModelConfig
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.compiler import Compiler
from hotlap.algos.registry import CONFIGS
from hotlap.collect import staleness
from hotlap.collect.collector import Collector
from hotlap.collect.fused import FusedCollector
from hotlap.collect.turns import make_collector
from hotlap.envs.tensor.classic import TASKS
from hotlap.nn.policy import build_policy

SLOTS, HORIZON, SEGMENT = 5, 8, 4


def task(name):
    return lambda: TASKS[name](TASKS[name].Config(max_episode_steps=11), SLOTS)


def some_actions(env, state):
    return torch.stack([state["count"] != 1, state["count"] >= 0], 1)


# Each case has an environment, an algorithm and the model's settings.
CASES = {
    "groups": (Chase, "ppo", {}),
    "unread group": (Chase, "sac", {"actor_groups": ["offset"], "critic_groups": ["offset"]}),
    "masks and parts": (Gears, "ppo", {}),
    "memory": (Gears, "ppo", {"memory": "gru", "memory_size": 8}),
    "masked memory": (variant(legal_actions=some_actions), "ppo", {"memory": "lstm", "memory_size": 8}),
    "no time limit": (variant(time_limit=None), "ppo", {}),
    "action values": (variant(legal_actions=some_actions), "dqn", {}),
    **{name: (task(name), "ppo", {}) for name in TASKS},
}


def collector(kind, make_env, algo="ppo", model=None, accel=None):
    env, accel = sized(make_env(), SLOTS), accel or Accelerator()
    policy = build_policy(env.spec, ModelConfig(hidden=(16,), **model or {}), CONFIGS[algo]().networks, 0)
    return kind(env, policy, HORIZON, accel, 0, SEGMENT)


def assert_same_batch(first, second, tolerance=0.0):
    first, second = asdict(first), asdict(second)
    assert first.pop("metrics") == pytest.approx(second.pop("metrics"), abs=10 * tolerance)
    assert_close(first, second, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_its_batches_are_the_ordinary_collectors(case):
    ordinary, fused = (collector(kind, *CASES[case]) for kind in (Collector, FusedCollector))
    for _ in range(3):
        assert_same_batch(batch := ordinary.next(), fused.next())
    assert batch.metrics["episodes"] >= SLOTS
    ordinary.restart_episodes(), fused.restart_episodes()
    assert_same_batch(ordinary.next(), fused.next())


@pytest.mark.parametrize("kinds", [(Collector, FusedCollector), (FusedCollector, Collector), (FusedCollector,) * 2])
def test_either_continues_from_the_others_state(kinds):
    first, second = (collector(kind, *CASES["memory"]) for kind in kinds)
    first.next(), first.next(), second.next()
    second.load_state_dict(first.state_dict())
    assert_same_batch(first.next(), second.next())


def test_a_run_fuses_only_what_it_can():
    sets = variant(
        observations=Group(shape=(2, 1), unordered=True),
        observe=lambda _, state: state["count"][:, None, None].repeat(1, 2, 1),
    )
    compiling = Accelerator(compile_mode="default")
    assert type(collector(make_collector, sets, accel=compiling)) is FusedCollector
    assert (
        type(collector(make_collector, sets, model={"sets": {"dropout": {"obs": 0.5}}}, accel=compiling)) is Collector
    )
    assert type(collector(make_collector, Chase, accel=Accelerator(compile_mode="default", offload=True))) is Collector
    assert type(collector(make_collector, Chase)) is Collector


class Poisoned(Chase):
    """Slot 3 gives NaN in one field, at or after its tenth step, which is a truncation. NaN fails as an index."""

    def __init__(self, field):
        super().__init__()
        self.field, self.poison = field, torch.zeros(SLOTS)

    def start(self, noise):
        return super().start(noise) | {"age": torch.zeros(SLOTS)}

    def transition(self, state, action, noise):
        state, reward, *_ = super().transition(state, action + 0 * self.table[state["position"].long()], noise)
        state["age"] += 1
        state["position"] += self.bad("state", state["age"] == 1)[:, None]
        return state, reward + self.bad("reward", state["age"] == 5), False

    def observe(self, state):
        bad = self.bad("final", state["age"] == 5) + self.bad("obs", state["age"] == 1)
        return super().observe(state) | {"offset": state["position"] + bad[:, None]}

    def bad(self, field, rows):
        return torch.where(rows & (field == self.field), self.poison, 0.0)


def error_of(kind, make_env, spoil, model=None, accel=None):
    source = collector(kind, make_env, model=model, accel=accel)
    source.next()
    with torch.no_grad():
        spoil(source)
    with pytest.raises(GuardError) as error:
        source.next()
    assert source.state_dict()["env"] is None
    return str(error.value), source.env.state


@pytest.mark.parametrize("model", [{}, {"memory": "gru", "memory_size": 8}], ids=["plain", "memory"])
@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("obs", "Non-finite observation 'offset' at step 11, slot 3, element 0: nan."),
        ("state", "Non-finite observation 'offset' at step 11, slot 3, element 0: nan."),
        ("final", "Non-finite final observation 'offset' at step 10, slot 3, element 0: nan."),
        ("reward", "Non-finite reward at step 10, slot 3: nan."),
    ],
)
def test_the_guard_names_the_step_slot_and_field(field, message, model):
    for kind in (Collector, FusedCollector):
        said, _ = error_of(kind, lambda: Poisoned(field), lambda source: source.env.poison[3].fill_(torch.nan), model)
        assert said == message


@pytest.mark.parametrize("make_env", [Chase, Gears])
def test_a_non_finite_action_never_reaches_the_state(make_env):
    def spoil(source):
        for weights in source._policy.head.parameters():
            weights.fill_(torch.nan)

    (expected, _), (said, state) = (error_of(kind, make_env, spoil) for kind in (Collector, FusedCollector))
    assert said == expected and said.startswith("Non-finite action") and "at step 8, slot 0" in said
    assert all(values.isfinite().all() for values in state.values())


def test_an_empty_mask_is_named():
    stuck = variant(legal_actions=lambda self, state: (state["count"] < self.limit)[:, None].repeat(1, 2), limit=9)
    errors = [
        error_of(kind, stuck, lambda source: setattr(source.env, "limit", 2)) for kind in (Collector, FusedCollector)
    ]
    assert errors[0][0] == errors[1][0] and errors[0][0].startswith("The action mask has no legal action at step")


class Pretending(Compiler):
    """Claims to compile, so that changes are watched for, and runs eagerly."""

    def __call__(self, step, name=None):
        return step


class Curriculum(Chase):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.options, self.unread = SimpleNamespace(shift=0.0), 0

    def transition(self, state, action, noise):
        return super().transition(state, self.scale * action + self.options.shift, noise)

    def change(self, function):
        function(self)


def watched():
    accel = Accelerator()
    accel.compile = Pretending("default")
    source = collector(FusedCollector, Curriculum, accel=accel)
    source.next()
    return source


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda env: setattr(env, "bonus", 2.0), "`bonus`"),
        (lambda env: setattr(env, "scale", 2.0), "`scale`"),
        (lambda env: setattr(env, "wind", torch.tensor(0.1)), "`wind`"),
        (lambda env: setattr(env, "time_limit", 9), "`time_limit`"),
        (lambda env: setattr(env.options, "shift", 1.0), "A Python value"),
    ],
)
def test_a_change_that_compiled_code_would_ignore_is_refused(change, named):
    source = watched()
    for call in (lambda: source.call_envs("change", [change], {}), source.next):
        with pytest.raises(ConfigError, match=f"^{named} has changed, but the compiled step of Curriculum"):
            call()


def test_so_is_one_that_was_made_without_call_envs(monkeypatch):
    source = watched()
    monkeypatch.setattr(Curriculum, "scale", 2.0)
    with pytest.raises(ConfigError, match="`scale` has changed"):
        source.next()
    monkeypatch.setattr(staleness, "CHECK_EVERY", HORIZON)
    source = watched()
    source.env.options.shift = 1.0
    with pytest.raises(ConfigError, match="A Python value has changed"):
        source.next(), source.next()


def test_harmless_changes_are_allowed_and_checking_changes_nothing():
    source, twin = watched(), watched()
    source.call_envs("change", [lambda env: setattr(env, "unread", 1)], {})
    source.call_envs("set_level", [0.7], {"bonus": 1.0})
    twin.env.wind.fill_(0.7)
    assert_same_batch(source.next(), twin.next())


@pytest.mark.parametrize("case", ["groups", *map(slow, ["masked memory", *TASKS])])
def test_its_step_keeps_to_fixed_shapes_on_the_gpu(case, monkeypatch):
    """The meta device stands in for it. That has no values, so what needs them is left out."""
    collector(FusedCollector, *CASES[case], real := listing("cpu")).next()
    monkeypatch.setattr("hotlap.ops.randomness.RandomStream.__init__", lambda *_: None)
    monkeypatch.setattr("hotlap.envs.tensor.stepper.same_values", lambda *_: True)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(
        "hotlap.envs.tensor.noise.NoiseStream.take",
        lambda self, steps: {
            kind: torch.empty(steps, SLOTS, each, device="meta") for kind, each in self._widths.items()
        },
    )

    def on_meta(env, policy, *others):
        env.to("meta")
        return FusedCollector(env, policy.to("meta"), *others)

    collector(on_meta, *CASES[case], fake := listing("meta"))
    require_capturable(fake.compile.steps[-1][0], real.compile.steps[-1][1])


@pytest.mark.parametrize("case", [each if each == "Pendulum-v1" else slow(each) for each in CASES])
def test_it_runs_as_one_generated_kernel(case):
    accel = Accelerator(compile_mode="kernels")
    ordinary, fused = collector(Collector, *CASES[case]), collector(make_collector, *CASES[case], accel)
    for _ in range(3):
        assert_same_batch(ordinary.next(), fused.next(), 1e-4)
    assert accel.compile.graphs == 1 and not accel.compile.left_to_inductor


def test_the_guard_works_within_a_kernel():
    def spoil(source):
        source.env.poison[3] = torch.nan

    said, _ = error_of(make_collector, lambda: Poisoned("state"), spoil, accel=Accelerator(compile_mode="kernels"))
    assert said == "Non-finite observation 'offset' at step 11, slot 3, element 0: nan."


@pytest.mark.slow
def test_a_compiled_curriculum_resumes_exactly_and_a_stale_one_is_refused():
    def raise_level(metrics, run):
        if run.step in (32, 160):
            run.call_envs("set_level", 20.0, bonus=1.0 if run.step == 32 else 2.0)

    settings = TINY | {"compile": "kernels", "callback": raise_level}
    hotlap.train(Chase, **settings, steps=128, out="whole")
    hotlap.train(Chase, **settings, steps=64, out="parts")
    hotlap.resume("parts", steps=128, quiet=True)
    assert_close(*(hotlap.load(run)._policy.state_dict() for run in ("whole", "parts")), rtol=0, atol=0)
    assert read_metrics("parts")[0]["return_mean"] > -10 and read_metrics("parts")[-1]["return_mean"] < -50
    with pytest.raises(ConfigError, match="`bonus` has changed"):
        hotlap.resume("parts", steps=256, quiet=True, callback=raise_level)
    hotlap.resume("parts", steps=256, quiet=True)
    assert [line["step"] for line in read_metrics("parts")] == list(range(32, 257, 32))


@pytest.mark.traced
def test_it_can_be_traced_for_inductor():
    accel = Accelerator(compile_mode="default")
    ordinary, fused = (
        collector(Collector, *CASES["masked memory"]),
        collector(make_collector, *CASES["masked memory"], accel),
    )
    for _ in range(2):
        assert_same_batch(ordinary.next(), fused.next(), 1e-4)
    assert accel.compile.graphs == 1
