import csv
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import yaml

import hotlap
from hotlap.analysis.reports.bootstrap import interquartile_mean, probability_of_improvement
from hotlap.analysis.reports.experiments import Entry, group_runs
from hotlap.analysis.reports.scores import compare
from hotlap.store.experiments import Seeds, Sweep, Trial, finalist_folder, seed_folder, trial_folder


def test_the_interquartile_mean_drops_a_quarter_of_the_pooled_scores_from_each_end():
    assert interquartile_mean([[100, 1, 2, 4, 9, -50, 6]]).value == pytest.approx((1 + 2 + 4 + 6 + 9) / 5)
    assert interquartile_mean([[0, 1, 2, 3], [10, 20, 30, 40]]).value == (2 + 3 + 10 + 20) / 4
    assert interquartile_mean([[7]]) == (7, None, None) and interquartile_mean([[1, 3], [8]]) == (4, None, None)


def test_the_bootstrap_resamples_runs_within_each_task():
    # Three draws are all the 0, or all the 9, one time in 27, which is more than 2.5%.
    assert interquartile_mean([[0, 3, 9]]) == (4, 0, 9)
    # Of four draws, three or more are the 8 with chance 13/256, which leaves only 8s.
    assert interquartile_mean([[0, 0, 0, 8]]) == (0, 0, 8)
    # The 8s are Binomial(5, 0.2): four or more have chance 0.7%, and three or more 5.8%. Three leave 0, 8 and 8.
    assert interquartile_mean([[0, 0, 0, 0, 8]]) == pytest.approx((0, 0, 16 / 3))
    assert interquartile_mean([[0, 0], [1, 1]]) == (0.5, 0.5, 0.5)


def test_the_probability_of_improvement_counts_a_tie_as_a_half():
    assert probability_of_improvement([[1, 2, 3]], [[2, 0]]).value == pytest.approx((1 + 1.5 + 2) / 6)
    assert probability_of_improvement([[5, 5]], [[5, 5, 5]]) == (0.5, 0.5, 0.5)
    assert probability_of_improvement([[0, 2]], [[1, 1]]) == (0.5, 0, 1)
    assert probability_of_improvement([[2, 3], [10, 10]], [[0, 1], [10, 10, 10]]) == (0.75, 0.75, 0.75)


def test_intervals_repeat_in_any_order_and_take_little_memory():
    x, y = np.random.default_rng(0).normal(size=(2, 250))
    assert probability_of_improvement([x[:9]], [y[:9]]) == probability_of_improvement([x[8::-1]], [y[8::-1]])
    tracemalloc.start()
    interquartile_mean([x])  # All resamples at once would take 100 MB.
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6


def entries(scores, target="a", algo="ppo", step=100, first_seed=0, evaluated=True, **settings):
    settings = {"target": target, "algo.name": algo, "steps": 100} | settings
    logs = [{"return_mean": -score} | ({"eval_return_mean": score} if evaluated else {}) for score in scores]
    return [
        Entry("run", settings | {"seed": seed}, [{"step": step} | line]) for seed, line in enumerate(logs, first_seed)
    ]


def compared(runs):
    return compare(group_runs(runs, str, one_env=False))


def values(ranking):
    return {result.label: [score.value for score in result.runs] for result in ranking.results}


def test_an_evaluation_is_never_compared_with_a_training_return():
    (task,) = compared(entries([1, 2]) + entries([3, 4], algo="sac")).tasks
    assert task.evaluated and list(values(task).items()) == [("sac", [3, 4]), ("ppo", [1, 2])]
    (task,) = compared(entries([1, 2]) + entries([3, 4], algo="sac", evaluated=False)).tasks
    assert not task.evaluated and list(values(task).items()) == [("ppo", [-1, -2]), ("sac", [-3, -4])]


def test_unfinished_repeated_and_unscored_runs_are_no_samples():
    runs = entries([1, 2, float("nan")]) + entries([1], keep_checkpoints=9, tracker="wandb")
    runs += entries([9], step=10, first_seed=5, evaluated=False) + entries([5, 6], algo="sac", step=50)
    (task,) = compared(runs + entries([0], algo="dqn")).tasks
    assert values(task) == {"sac": [5, 6], "ppo": [1, 2], "dqn": [0]}
    (pair,) = task.improvements
    assert (pair.first.label, pair.probability.value, pair.same_length) == ("sac", 1, False)


def test_tasks_are_pooled_only_after_normalising():
    runs = entries([0, 4]) + entries([6, 10], algo="sac")
    runs += entries([-100, -300, -200], "b", **{"algo.lr": 1}) + entries([-500, -200], "b", "sac")
    comparison = compared(runs)
    assert comparison.bounds == [(0, 10), (-500, -100)]
    # PPO has 0, 0.4 and 1, 0.5, as its third seed on b is spare. SAC has 0.6, 1 and 0, 0.75.
    iqms = {result.label: result.iqm.value for result in comparison.overall.results}
    assert iqms == pytest.approx({"ppo": 0.45, "sac": 0.675})
    assert comparison.overall.improvements[0].probability.value == pytest.approx((1 + 1.5 / 6) / 2)

    apart = compared(entries([1, 2], **{"env.reward": 1}) + entries([10, 20], **{"env.reward": 10}))
    assert [task.label for task in apart.tasks] == ["a env.reward=1", "a env.reward=10"] and apart.overall is None


def test_a_branch_is_an_experiment_with_a_head_start():
    runs = entries([1], branch=None) + entries([2], branch="/runs/first:100")
    assert [each.has_head_start for each in group_runs(runs, str, one_env=False)] == [False, True]


def test_many_methods_are_compared_with_the_best_alone():
    (task,) = compared([run for lr in range(7) for run in entries([lr, lr + 1], **{"algo.lr": lr})]).tasks
    assert [pair.first.label for pair in task.improvements] == ["ppo algo.lr=6"] * 6


def write_run(folder, score, **settings):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text('{"format": 4}')
    (folder / "config.yaml").write_text(yaml.safe_dump({"target": "mine:make", "steps": 100} | settings))
    line = {"step": 100, "return_mean": 0, "eval_return_mean": score, "success_rate": 0.5, "info/lap": 3}
    (folder / "metrics.jsonl").write_text(json.dumps(line | {"eval_episodes": 7}) + "\n")


def write_seeds(folder, scores, **settings):
    for seed, score in enumerate(scores, 1):
        if score is not None:
            write_run(seed_folder(folder, seed), score, seed=seed, **settings)
    Seeds(id="1", call={"target": "cartpole"}, seeds=list(range(1, len(scores) + 1))).write(folder)


def read_table(path="table.csv"):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def read_words(path="report.html"):
    return " ".join(re.sub("<[^>]*>", " ", Path(path).read_text(encoding="utf-8")).split())


def test_folders_of_seeds_give_scores_and_a_table(command):
    env = {"api_key": "walnut", "gravity": -9.5}
    write_seeds(Path("=1+1"), [-1, -2, -4, -100, None], env=env)
    write_seeds(Path("other"), [-3, -200], env=env, algo={"lr": 0.5})
    assert command("report", "=1+1", "other", "other/seed-1", "--csv", "table.csv").returncode == 0
    words, rows = read_words(), read_table()
    assert re.search(r"algo.lr=[\d.]+ -3 \(-100 to -1\) -26.75 ", words) and "algo.lr=0.5 0.75 " in words
    assert "have not started: =1+1/seed-5" in words and "Training success rate" in words
    assert "own numbers info/lap" in words and "walnut" not in words + str(rows)
    assert [float(row["score"]) for row in rows] == [-1, -2, -4, -100, -3, -200]
    expected = {"run": "'=1+1/seed-1", "seed": "1", "env.gravity": "-9.5", "env.api_key": "(hidden)"}
    assert (expected | {"eval_episodes": "20", "result.eval_episodes": "7.0"}).items() <= rows[0].items()


@pytest.mark.parametrize("name", ["a/seed-1/metrics.jsonl", "a/seeds.json", "b/inputs/prices.csv", "link/prices.csv"])
def test_the_table_never_replaces_a_file_of_a_run(name):
    write_seeds(Path("a"), [1])
    write_run(Path("b"), 1)
    Path("b/inputs").mkdir()
    Path("b/inputs/prices.csv").write_text("kept")
    Path("link").symlink_to("b/inputs")
    before = Path(name).read_text()
    with pytest.raises(hotlap.ConfigError, match=re.escape(name)):
        hotlap.report("a", csv=name)
    assert Path(name).read_text() == before and not Path("report.html").exists()


def test_a_sweep_names_its_best_by_fresh_seeds_and_hides_secrets():
    states = ["complete", "complete", "pruned", "failed", "running"]
    trials = [
        Trial(settings={"algo.lr": 10.0**-number, "env.token": f"walnut{number}"}, state=state, scores=scores)
        for number, (state, scores) in enumerate(zip(states, [[1, 90], [1, 80], [95], [], []], strict=True))
    ]
    trials[0].fresh_scores, trials[1].fresh_scores = [10, None], [40, 60]
    call = {"target": "mine", "env": {"password": "quince"}, "algo.motto": "quince", "stages": [{"env": "quince"}]}
    space = {"algo.lr": "1e-4..1", "env.token": ["walnut0", "walnut1"]}
    sweep = Sweep(id="1", call=call, space=space, trials=trials, importance={"env.token": 0.2, "algo.lr": 0.8}, best=1)
    folder = Path("search")
    write_run(trial_folder(folder, 0), 90, algo={"name": "mine:Algorithm"})
    write_seeds(finalist_folder(folder, 1), [1, 2])  # The sweep's own evaluation outranks these.
    sweep.write(folder)

    hotlap.report(folder, csv="table.csv")
    words, rows = read_words(), read_table()
    assert "those of trial 1. They score 50 on 2 fresh seeds, with a 95% interval of -77.06 to 177.1." in words
    assert "10; failed" in words and "algo.lr 80% env.token 20%" in words and "optimistic" in words
    assert re.findall(r"trial (\d) \S+ [a-z]+ \d", words) == ["0", "1", "2", "4", "3"]
    assert not re.search("walnut|quince", Path("report.html").read_text(encoding="utf-8") + str(rows))
    assert [(row["trial"], row["score"], row["fresh_mean"]) for row in rows] == [
        *[("0", "90.0", "10.0"), ("1", "80.0", "50.0"), ("2", "95.0", ""), ("3", "", ""), ("4", "", "")],
        *[("1", "40.0", ""), ("1", "60.0", "")],
    ]
    # The range has a logarithmic axis, so the three scored trials are evenly spaced.
    chart = Path("report.html").read_text(encoding="utf-8").split("<figcaption>algo.lr")[1].split("</figure>")[0]
    across = sorted(map(float, re.findall(r"M ([\d.]+) [\d.]+\s+L \1 ", chart)))
    assert len(across) == 3 and across[1] - across[0] == pytest.approx(across[2] - across[1], abs=0.01)


@pytest.mark.parametrize("trials", [[], [Trial(settings={"algo": "sac"}, scores=[1])]])
def test_a_sweep_that_has_just_begun_has_no_result(trials):
    Sweep(id="1", call={"target": "cartpole"}, space={"algo": ["ppo", "sac"]}, trials=trials).write(Path())
    hotlap.report(".", csv="table.csv")
    assert "no result yet" in read_words() and [row["algo.name"] for row in read_table()] == ["sac"] * len(trials)
