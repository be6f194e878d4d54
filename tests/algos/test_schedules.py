import pytest
from helpers import assert_same_state, engine, iterate, read_metrics, tiny, weights
from torch.testing import assert_close
from toys import Aim

import hotlap
from hotlap import ConfigError, Schedule
from hotlap.accel.accelerator import Accelerator


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("linear", [16, 12.25, 8.5, 1, 1]), ("cosine", [16, 13.8033, 8.5, 1, 1]), ("exponential", [16, 8, 4, 1, 1])],
)
def test_shapes_by_hand(shape, expected):
    schedule = Schedule(start=16, end=1, shape=shape, until=0.8)
    assert [schedule.at(progress) for progress in (0, 0.2, 0.4, 0.8, 1)] == pytest.approx(expected, rel=1e-5)


@pytest.mark.traced
def test_a_compiled_step_follows_its_schedules():
    """Halfway through, it must learn as with the halfway values."""
    accel, ends = Accelerator(compile_mode="default"), {"lr": (0, 0.02), "clip": (0.9, 0.01), "entropy_coef": (0, 1)}
    scheduled = engine(Aim, accel=accel, **{name: Schedule(start=a, end=b, until=0.5) for name, (a, b) in ends.items()})
    fixed = engine(Aim, lr=0, clip=0.01, entropy_coef=1)
    assert iterate(*scheduled, 0)["lr"] == iterate(*fixed, 0)["lr"] == 0
    fixed[1]._gradient_step.optimizer.lr.fill_(0.02)
    for learner in (scheduled[1], fixed[1]):  # the first gradients differed
        learner._gradient_step.load_state_dict(engine(Aim, lr=0.02)[1]._gradient_step.state_dict())
    found, expected = iterate(*scheduled, 0.5), iterate(*fixed, 0.5)
    assert found == pytest.approx(expected | {"clip": 0.01, "entropy_coef": 1}, rel=1e-3, abs=1e-5)
    assert expected["clip_fraction"] > 0.2 and accel.compile.graphs == 3
    assert_close(weights(scheduled[1].policy), weights(fixed[1].policy), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_schedule_is_logged_saved_and_resumed(name):
    settings = tiny(name, lr={"start": 0.004, "end": 0}) | {"steps": 128}
    del settings["algo"]["schedule"]
    whole, stopped = hotlap.train(Aim, **settings), hotlap.train(Aim, **settings, callback=lambda m: m["step"] < 64)
    assert [line["lr"] for line in read_metrics(whole.folder)] == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert_same_state(hotlap.resume(stopped.folder, quiet=True), whole)


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        ({"clip": {"start": 0.2}}, r"algo\.clip\.end"),
        ({"clip": {"start": 0.2, "end": 0}}, r"algo\.clip\.end.*greater than 0"),
        ({"clip": {"start": 0.2, "edn": 0.1}}, r"Did you mean 'algo\.clip\.end'"),
        ({"lr": {"start": 0.1, "end": 0, "shape": "exponential"}}, "above zero"),
        ({"lr": lambda progress: 0.1}, r"can't be a function.*Schedule"),
        ({"lr": {"start": 0.1, "end": 0}, "schedule": "cosine"}, r"algo\.schedule has no effect"),
        ({"lr": {"start": 0.1, "end": 0}, "schedule": "adaptive"}, r"algo\.schedule has no effect"),
        ({"gamma": {"start": 0.9, "end": 0.99}}, r"algo\.gamma"),
    ],
)
def test_a_bad_schedule_is_refused(algo, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(Aim, algo=algo, steps=1, quiet=True)
