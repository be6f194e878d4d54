"""An evaluation reports the environment's successes, the numbers in its `info`, and its true score."""

import pytest
from gymnasium import wrappers
from helpers import TINY, read_metrics
from test_infos import NEXT, SAME, Game, Lives, clipped, vector

import hotlap

OF_GAME = {"episodes": 4, "return_mean": 40, "return_sem": 0, "length_mean": 4, "success_rate": 0.5}
OF_GAME |= {"info/age": 2.5, "info/motor/hot": 0.25, "info/games": 2.5}


def stay(obs):
    return 0


@pytest.mark.parametrize("listed", [{"episodes": 4}, {"seeds": range(4)}])
def test_each_row_has_its_own_success_and_numbers(listed):
    results = hotlap.evaluate(stay, clipped, rows=True, **listed)
    rows = results.pop("rows")
    assert results == OF_GAME | {"learner_return_mean": 4}
    assert [(row["return"], row["success"], row["info/games"], row["info/age"]) for row in rows] == [
        (40, 0, 1, 2.5),
        (40, 1, 2, 2.5),
        (40, 0, 3, 2.5),
        (40, 1, 4, 2.5),
    ]


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_a_vector_environment_gives_the_same(mode):
    assert hotlap.evaluate(stay, lambda: vector(Game, mode), episodes=4) == OF_GAME


@pytest.mark.parametrize("listed", [{"episodes": 3}, {"seeds": range(3)}])
@pytest.mark.parametrize("mode", [None, NEXT, SAME])
@pytest.mark.parametrize(
    ("make_one", "expected"),
    [(lambda: Lives(clipped()), [40, 4, 2]), (lambda: wrappers.TimeLimit(clipped(), 3), [30, 3, 3])],
)
def test_an_episode_is_the_tasks_own(make_one, expected, mode, listed):
    results = hotlap.evaluate(stay, make_one if mode is None else lambda: vector(make_one, mode), **listed)
    assert [results[name] for name in ("return_mean", "length_mean", "learner_return_mean")] == expected


def test_periodic_evaluation_reports_them_too():
    hotlap.train(clipped, **TINY, steps=32, eval_every=32, eval_episodes=4, out="run")
    (line,) = read_metrics("run")
    assert [line[f"eval_{name}"] for name in ("return_mean", "success_rate", "info/age")] == [40, 0.5, 2.5]
