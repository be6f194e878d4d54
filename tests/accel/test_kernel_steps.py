"""What a generated kernel does with its state and its arguments, how it is called, and what it refuses."""

import numpy as np
import pytest
import torch
from kernel_checks import built, listed, normal, seeded
from torch.nn import functional as F
from torch.testing import assert_close

from hotlap.accel.compiler import Compiler
from hotlap.accel.kernels import building
from hotlap.accel.kernels.program import Unsupported
from hotlap.accel.kernels.recording import record
from hotlap.accel.loops import scan


class Running:
    """A step that changes its state through several views, and returns what it saw on the way."""

    def __init__(self):
        self.flat, self.count = torch.arange(40.0), torch.zeros((), dtype=torch.int64)
        self.table, self.seen = self.flat[5:].view(5, 7), torch.zeros(7, dtype=torch.bool)

    def __call__(self, row, scale):
        before, view = self.table.clone(), self.flat[:9]
        self.table.index_copy_(0, (self.count % 5).view(1), (row * scale["rows"])[None])
        self.table.T[1::2].mul_(0.5)
        self.flat[:5] = self.flat[:5].roll(1) + torch.tensor([1.0, 2, 3, 4, 5]).add_(row[:5])
        self.seen |= row > 1
        self.count += 1
        return before, {"view": view, "count": self.count, "seen": self.seen.sum(), "row": row}

    def state(self):
        return self.flat, self.count, self.seen


def on_kernels(step):
    compiler = Compiler("kernels")
    return compiler, compiler(step)


def copied(results):
    return results[0].clone(), {name: each.clone() for name, each in results[1].items()}


@pytest.mark.parametrize("way", ["call", "bind", "repeat"])
def test_every_way_of_calling_changes_the_state_as_eager_calls_do(way):
    ours, theirs = Running(), Running()
    (compiler, step), (rows,) = on_kernels(ours), seeded(lambda: [normal(24, 8)[1::2, 1:]], 0)
    scale, place = {"rows": torch.tensor(2.0)}, torch.zeros(7)
    expected = [copied(theirs(row, scale)) for row in rows]
    if way == "call":
        found = [step(row, scale) for row in rows]
    elif way == "bind":
        bound = compiler.bind(step, place, scale)
        found = [(place.copy_(row), copied(bound()))[1] for row in rows]
    else:
        parts = [compiler.repeat(step, [part], scale) for part in rows.split([1, 7, 4])]
        found = [(a[n], {name: each[n] for name, each in b.items()}) for a, b in parts for n in range(len(a))]
    assert_close(found, expected)
    assert_close(ours.state(), theirs.state())
    assert (compiler.graphs, compiler.left_to_inductor) == (1, {})


def test_recording_changes_nothing_even_if_it_fails():
    running, row = Running(), torch.ones(7)

    def step(row, fails):
        running(row.mul_(3), {"rows": 2})
        return (row.nonzero() if fails else row,)

    record(lambda row: step(row, False), [row])
    with pytest.raises(Unsupported):
        record(lambda row: step(row, True), [row])
    assert_close(running.state(), Running().state(), rtol=0, atol=0)
    assert row.tolist() == [1] * 7 and float(row[0]) == 1


def test_arguments_that_overlapped_when_recorded_need_not_later():
    same = torch.arange(6.0)
    run = built(lambda x, y: (x - y,), [same[:5], same[:5]])
    assert run([same[1:], same[:5]])[0].tolist() == [1] * 5


def test_a_step_within_a_step_becomes_part_of_it():
    compiler, inner = on_kernels(lambda x: (x - 1,))
    bound = compiler.bind(inner, place := torch.zeros(5))
    assert bound()[0].tolist() == [-1] * 5
    outer = compiler(lambda x: (inner(x * 2)[0] * 3, bound()[0], compiler.repeat(inner, [x[None]])[0][0]))
    found = [[each[0].item() for each in outer(place.fill_(value).clone())] for value in (1.0, 2.0)]
    assert found == [[3, 0, 0], [9, 1, 1]]
    assert (compiler.graphs, compiler.left_to_inductor) == (2, {})


def test_state_that_moves_to_shared_memory_is_followed():
    """Sending a tensor to another process moves it like this, and frees the memory where it was."""
    total, one = torch.zeros(5), torch.ones(5)
    compiler, step = on_kernels(lambda x: (total.add_(x),))
    bound = compiler.bind(step, one)
    bound()
    total.share_memory_()
    step(one), bound(), compiler.repeat(step, [one[None]])
    assert total.tolist() == [4] * 5


@pytest.mark.usefixtures("fallback_allowed")
def test_a_step_that_stores_a_new_tensor_runs_eagerly(caplog):
    kept = {"largest": torch.zeros(())}

    def step(x):
        kept["largest"] = kept["largest"].maximum(x)
        return (x / kept["largest"],)

    compiler, compiled = on_kernels(step)
    assert [compiled(torch.tensor(value))[0].item() for value in (1.0, 4.0, 2.0)] == [1, 1, 0.5]
    assert compiler.mode == "off" and "stores a new tensor" in caplog.text


def test_a_tensor_that_is_only_waiting_for_the_garbage_collector_is_not_stored():
    def step(x):
        (cycle := [x + 1]).append(cycle)
        return (cycle[0],)

    assert record(step, [torch.ones(2)]).statements


def test_positions_out_of_range_and_division_by_zero_are_errors():
    def step(x, gathered, scattered, selected, row, column, label, hot, divisor):
        return (
            *(x.gather(1, gathered.expand(4, 2)), x.scatter(0, scattered.expand(1, 3), 1.0)),
            *(x.index_select(1, selected), x[row, column], F.nll_loss(x[:1], label), F.one_hot(hot, 3), row // divisor),
        )

    x, good = torch.arange(12.0).view(4, 3), [torch.tensor([1]) for _ in range(8)]
    run = built(step, [x, *good])
    wrong = [(3, -1), (4, -1), (3, -1), (4, -5), (3, -4), (3, -1), (3, -1)]
    for place, values in enumerate(wrong):
        for value in (*values, 2**62, -(2**63)):
            with pytest.raises(IndexError, match="out of range"):
                run([x, *good[:place], torch.tensor([value]), *good[place + 1 :]])
    with pytest.raises(ZeroDivisionError):
        run([x, *good[:-1], torch.tensor([0])])
    assert_close(run([x, *good]), list(step(x, *good)))  # An error is not remembered.


def test_repeating_stops_at_the_first_error():
    counts = torch.zeros(3)
    compiler, step = on_kernels(lambda index: (counts.scatter_add_(0, index, torch.ones(1)),))
    with pytest.raises(IndexError):
        compiler.repeat(step, [torch.tensor([[1], [1], [3], [2]])])
    assert counts[1:].tolist() == [2, 0]


def test_another_number_builds_nothing(monkeypatch):
    def scaled(gamma, clip):
        return lambda x: ((gamma * x + (1 - gamma)).clamp(1 - clip, 1 + clip).lerp(x, clip).where(x > clip, gamma),)

    x = torch.linspace(-2, 2, 33)
    built(scaled(0.99, 0.2), [x])
    monkeypatch.setattr(building, "_build", lambda *_: pytest.fail("it was built again"))
    for gamma, clip in ((0.5, 0.7), (1, 0), (0.25, 0.25)):
        assert_close(built(scaled(gamma, clip), [x])([x])[0], scaled(gamma, clip)(x)[0])


READ, STATE = "reads a tensor's value", torch.zeros(4, 6)
REFUSED = {
    "item": (READ, lambda x: x * x[0, 0].item()),
    "if": (READ, lambda x: x if x.sum() > 0 else -x),
    "tolist": (READ, lambda x: x * x.tolist()[0][0]),
    "numpy": (READ, lambda x: torch.from_numpy(np.exp(x.numpy()))),
    "asarray": (READ, lambda x: x * np.asarray(x).sum()),
    "address": (READ, lambda x: x * (x.data_ptr() > 0)),
    "list of floats": (READ, lambda x: torch.tensor([x.sum(), x.mean()])),
    "list of whole numbers": (READ, lambda x: torch.tensor([x.argmax()])),
    "list of booleans": (READ, lambda x: torch.as_tensor([x.any(), x.all()])),
    "list of rows": (READ, lambda x: x.new_tensor([list(row) for row in x])),
    "a size": (READ, lambda x: x[: x.argmax()]),
    "a fill": (READ, lambda x: torch.full((3,), x.sum())),
    "a range": (READ, lambda x: torch.arange(x.argmax())),
    "ends": ("linspace", lambda x: torch.linspace(x.min(), x.max(), 5)),
    "counted classes": ("aminmax", lambda x: F.one_hot(x.argmax(1))),
    "validation": (READ, lambda x: torch.distributions.Normal(x, 1.0, validate_args=True).mean),
    "equal": ("equal", lambda x: x * torch.equal(x, x)),
    "mask": ("index", lambda x: x[x > 0]),
    "nonzero": ("nonzero", lambda x: x.nonzero()),
    "randn": ("randn", lambda x: x + torch.randn_like(x)),
    "rand": ("rand", lambda x: x + torch.rand(6)),
    "normal_": ("normal_", lambda x: x.clone().normal_()),
    "dropout": ("bernoulli", lambda x: F.dropout(x)),
    "multinomial": ("multinomial", lambda x: x.softmax(1).multinomial(1)),
    "convolution": ("convolution", lambda x: F.conv1d(x, torch.ones(2, 4, 3))),
    "batch norm": ("batch_norm", lambda x: F.batch_norm(x, STATE[0], STATE[1], training=True)),
    "half": ("float16", lambda x: x.half().float()),
    "bits": ("a view of", lambda x: (x + 1).view(torch.int32) + 1),
    "scatter that multiplies": ("reduce", lambda x: x.scatter(0, torch.zeros(1, 6).long(), 2.0, reduce="multiply")),
    "truncating division": ("rounding_mode", lambda x: x.div(2, rounding_mode="trunc")),
    "digits": ("decimals", lambda x: x.round(decimals=1)),
    "two outs": ("`out`", lambda x: torch.max(x, 0, out=(STATE[0], torch.zeros(6).long()))),
    "resizing": ("resize_", lambda x: x.clone().resize_(30)),
    "a long loop": ("more than", lambda x: sum(x for _ in range(200))),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_covered_is_refused_by_name(case, monkeypatch):
    monkeypatch.setattr("hotlap.accel.kernels.recording.MOST_STATEMENTS", 100)
    cause, function = REFUSED[case]
    with pytest.raises(RuntimeError if cause == READ else Unsupported, match=cause):
        record(lambda x: listed(function(x)), seeded(lambda: [normal(4, 6)], 0))


def test_an_argument_that_is_also_changed_state_is_refused():
    with pytest.raises(Unsupported, match="another way"):
        record(lambda x: (STATE.add_(x),), [STATE[1]])


def test_a_loop_over_time_is_refused():
    with pytest.raises(Unsupported, match="a recurrent layer"):
        record(lambda x: scan(lambda carry, row, weight: (carry + row * weight,), x[0], [x], x[1]), [torch.ones(3, 2)])
