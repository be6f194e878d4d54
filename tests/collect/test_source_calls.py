"""`call_envs` in every source of batches."""

import time
from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch
from helpers import engine
from test_calls import Paid
from test_learner_group import in_two_processes

from hotlap import ConfigError, RunError
from hotlap.accel.accelerator import Accelerator
from hotlap.collect.pool import Pool
from hotlap.collect.shared_sources import ReplicatedSource, ShardedSource
from hotlap.distributed.processes import LocalWorkerGroup
from hotlap.envs.adapters.adapt import adapt


def paid_copies(level):
    return closing(adapt(type("Started", (Paid,), {"level": level}), 2))


@contextmanager
def started_pool(start_workers, levels):
    """Each worker has two environments, which start at its level."""
    with closing(Pool(start_workers, 60, lambda: False)) as pool:
        pool.open([partial(paid_copies, level) for level in levels], 0)
        policy = engine(Paid, 2 * len(levels))[1].policy
        pool.start(policy, 4, 4, Accelerator(), {"compile_mode": "off"}, 1)
        yield pool


def levels_in(batch):
    assert (batch.reward == batch.reward[0]).all()
    return batch.reward[0].tolist()


def test_inline_a_call_takes_effect_in_the_next_batch_and_is_saved():
    first, second = (engine(Paid, 2)[0] for _ in range(2))
    first.next()
    assert first.call_envs("raise_level", (3,), {}) == [3, 3]
    second.load_state_dict(first.state_dict())
    assert levels_in(first.next()) == levels_in(second.next()) == [3, 3]


def test_with_workers_it_takes_effect_after_the_batch_that_is_under_way():
    with started_pool(partial(LocalWorkerGroup, ["Collector 0", "Collector 1"], 1, 60), [0, 100]) as pool:
        seen = []
        for interlude in (lambda: None, partial(time.sleep, 0.2), pool.state_dict):
            seen.append(levels_in(pool.next()))
            interlude()
            with pytest.raises(ConfigError, match="has no method 'missing'"):
                pool.call_envs("missing", (), {})
            with pytest.raises(RunError, match="the gearbox"):
                pool.call_envs("fail", (), {})
            answers = pool.call_envs("raise_level", (1,), {})
        seen += [levels_in(pool.next()) for _ in range(2)]
    assert answers == [3, 3, 103, 103]
    assert seen == [[level, level, 100 + level, 100 + level] for level in (0, 0, 1, 2, 3)]


def calls_among(group):
    collector = partial(engine, type("Started", (Paid,), {"level": 100 * group.rank}), 2)
    mirrored = ReplicatedSource(None if group.rank else collector()[0], group, torch.device("cpu"))
    found = []
    for source in (ShardedSource(collector()[0], group, 4), mirrored):
        with pytest.raises(ConfigError, match="has no method 'missing'"):
            source.call_envs("missing", (), {})
        found += [source.call_envs("raise_level", (1,), {}), levels_in(source.next())]
    return group.all_gather(found)


def test_every_learner_gets_all_answers_and_errors():
    assert in_two_processes(calls_among) == [[[1, 1, 101, 101], [own] * 2, [1, 1], [1, 1]] for own in (1, 101)]
