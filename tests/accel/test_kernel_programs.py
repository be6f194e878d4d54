"""Seeded random programs, which find the mistakes in ordering, fusing and tiling that nobody thought of."""

import random
from unittest import mock

import pytest
import torch
from helpers import slow
from kernel_checks import built, on_machine, seeded, whole
from torch.testing import assert_close

from hotlap.accel.kernels import tiling

LENGTHS = [(3, 17, 33), (16, 16, 32), (2, 5, 70), (4, 48, 131)]


def viewed(rng, x):
    """Return some view of a matrix, in which no two elements overlap."""
    views = [
        lambda: x,
        lambda: x.T,
        lambda: x[rng.randrange(len(x)) :],
        lambda: x[:, : rng.randrange(x.size(1)) + 1],
        lambda: x[:: rng.randint(1, 3), :: rng.randint(1, 2)],
        lambda: x.view(x.shape[::-1]) if x.is_contiguous() else x,
    ]
    return rng.choices(views, [10, 3, 1, 1, 1, 1])[0]()


def like(rng, pool, rows, columns=None):
    """Return a matrix from the pool with these lengths, by cutting or by broadcasting if none has them."""
    options = [view for x in pool for view in (x, x, x.T)]
    exact = [x for x in options if len(x) == rows and columns in (None, x.size(1))]
    if exact and rng.random() < 0.8:
        return rng.choice(exact[-9:])
    x = rng.choice(options)
    columns = columns or x.size(1)
    for dim, length in enumerate((rows, columns)):
        length = length if length <= x.size(dim) else 1
        x = x.narrow(dim, rng.randint(0, x.size(dim) - length), length)
    return x.expand(rows, columns)


def operation(rng, pool, writable):
    """Return a new matrix of small whole numbers, or change one in place. All of it is exact in any order."""
    x, dim = viewed(rng, rng.choice(pool[-4:] if rng.random() < 0.7 else pool)), rng.randrange(2)
    y = like(rng, pool, *x.shape)

    def product():
        dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16])
        other = like(rng, pool, x.size(1))
        if dtype == torch.bfloat16 and x.size(1) <= 256:  # These sums are exact in bf16 too.
            return (x.sign().to(dtype) @ other.sign().to(dtype)).float()
        return x @ other

    def batched():
        halves = [each.reshape(2, len(each) // 2, -1) for each in (x[: len(x) // 2 * 2], y[: len(x) // 2 * 2])]
        return (halves[0] @ halves[1].mT if dim else halves[0].mT @ halves[1]).sum(0)

    def positions():
        return y.abs().long().clamp(max=x.size(dim) - 1)

    def in_place():
        target = viewed(rng, rng.choice(writable))
        other = like(rng, pool, *target.shape).clone()
        changes = [
            lambda: target.copy_(other),
            lambda: target.sub_(other).clamp_(-9, 9),
            lambda: target.masked_fill_(other > 0, 2),
            lambda: target.scatter_add_(dim, other.abs().long().clamp(max=target.size(dim) - 1), other).clamp_(-9, 9),
        ]
        rng.choice(changes)()

    def bounded(values):
        return values.fmod(7) if rng.random() < 0.3 else values.clamp(-9, 9)

    operations = {
        lambda: bounded(product()): 5,
        lambda: bounded(batched()) if len(x) > 1 else x + 0: 1,
        lambda: bounded(rng.choice([torch.add, torch.sub, torch.mul, torch.maximum])(x, y)): 4,
        lambda: torch.where((x > y) ^ (y > 1), -x, y): 1,
        lambda: bounded(x - rng.choice([torch.sum, torch.amax, torch.amin])(y, rng.choice([dim, (0, 1)]), True)): 3,
        lambda: bounded(x.sum(dim, True) + (y > 5).any(dim, True)): 1,
        lambda: bounded(x.double() + (y > 0).sum(dim, True) - y.argmax(dim, True)).float(): 1,
        lambda: rng.choice([x.clone, x.T.contiguous().clone, lambda: x.flip(dim), lambda: x.roll(1, dim)])(): 2,
        lambda: torch.cat([x, y], dim) if x.size(dim) < 100 else torch.full_like(x, 2): 1,
        lambda: x.gather(dim, positions()): 1,
        lambda: bounded(x.cumsum(dim)) if x.size(dim) < 20 else x.sort(dim).values: 0.5,
        in_place: 3,
    }
    return rng.choices(list(operations), list(operations.values()))[0]()


def program(seed, state):
    def step(*arguments):
        rng, pool, writable = random.Random(seed), [*state, *arguments], list(state)
        for _ in range(30):
            if (made := operation(rng, pool, writable)) is not None:
                pool.append(made := made.contiguous())
                writable.append(made)
        return [pool[-1], *(each.sum(rng.randrange(2)) for each in rng.sample(pool, 4)), *rng.sample(pool, 2)]

    return step


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 60))])
def test_a_random_program_gives_exactly_what_eager_code_does(seed):
    rng = random.Random(seed)
    lengths = rng.choice(LENGTHS)
    shapes = [(rng.choice(lengths), rng.choice(lengths)) for _ in range(5)]

    def matrices(some, seed):
        return seeded(lambda: [whole(-3, 4, *shape).float() for shape in some], seed)

    ours, theirs = matrices(shapes[:2], 0), matrices(shapes[:2], 0)
    with (
        on_machine(rng.choice([16, 32, tiling.TILE]), threads=rng.randint(1, 3)),
        mock.patch.object(tiling, "LONG_VECTOR", rng.choice([30, tiling.LONG_VECTOR])),
    ):
        run = built(program(seed, ours), matrices(shapes[2:], 1))
    for values in (2, 3):
        arguments = matrices(shapes[2:], values)
        assert_close(run(arguments) + ours, program(seed, theirs)(*arguments) + theirs, rtol=0, atol=0)
