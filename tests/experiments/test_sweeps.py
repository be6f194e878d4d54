import io
import json
import signal
import statistics
import time
import traceback
from pathlib import Path

import pytest
from experiment_toys import hill
from helpers import TINY, TINY_ARGUMENTS, finish, read_metrics, start
from processes import descendants, gone

import hotlap
from hotlap.algos.registry import CONFIGS
from hotlap.config.overrides import dump_yaml, read_yaml
from hotlap.experiments.calls import Call
from hotlap.experiments.rehearsal import Rehearsal
from hotlap.experiments.space import Choices, Range, read_space, split_arguments
from hotlap.experiments.summaries import gist, written
from hotlap.experiments.sweeping import _divided
from hotlap.store.experiments import Sweep, Trial
from hotlap.training.display import Display

pytest.importorskip("optuna")

from hotlap.experiments.search import Search, grid, quiet_optuna
from hotlap.experiments.trials import _finalists

SMALL = {key: value for key, value in TINY.items() if key != "quiet"}


def rehearsed(target, space, **settings):
    return Rehearsal(Call({"target": target, **settings}), read_space(space))(None)


def test_a_sweep_finds_the_top_of_a_hill(command):
    fixed = [
        *TINY_ARGUMENTS,
        "steps=64",
        "env.fails_above=6",
        "eval_episodes=1",
        "finalists=2",
        "seeds=11,12",
        "jobs=1",
    ]
    done = command("sweep", "experiment_toys:hill", "env.x=1,3,4,7", "trials=4", *fixed, "out=found")
    assert done.returncode == 0 and "failed: ZeroDivisionError: too steep" in done.stdout, done.stderr
    record = Sweep.read("found")
    outcomes = {each.settings["env.x"]: (each.state, each.scores[-1:], each.fresh_scores) for each in record.trials}
    assert outcomes == {
        1: ("complete", [-4], []),
        3: ("complete", [0], [0, 0]),
        4: ("complete", [-1], [-1, -1]),
        7: ("failed", [], []),
    }
    assert record.trials[record.best].settings == {"env.x": 3}
    # The file repeats a finalist's run, and the trials had other seeds than those.
    hotlap.train("found/best.yaml", seed=11, out="again", quiet=True)
    assert read_yaml(Path("again/config.yaml")) | {"threads": 1} == read_yaml(
        Path(f"found/finalists/trial-{record.best}/seed-11/config.yaml")
    ) | {"threads": 1}
    assert len({read_yaml(path)["seed"] for path in Path("found/trials").glob("*/config.yaml")} - {11, 12}) == 4
    assert json.loads(command("eval", "found", "--json", "--episodes", 1).stdout)["return_mean"] == 0
    other = command("sweep", "experiment_toys:hill", "env.x=1,2", *fixed, "out=found")
    assert other.returncode == 2 and "differs in its ranges and choices" in other.stderr
    assert "can't change 'steps'" in command("resume", "found", "steps=128").stderr


@pytest.mark.slow
def test_from_python_poor_trials_are_pruned_and_more_can_be_added():
    space = {"env.x": "-10.0..10.0", "algo.gae_lambda": "0..1"}
    shared = {"env": {"pause": 0.001}, "steps": 320, "eval_episodes": 1, "finalists": 1, "seeds": [1], "out": "found"}
    result = hotlap.sweep(lambda **env: hill(**env), space, trials=20, **TINY, **shared)
    record = Sweep.read("found")
    pruned = [number for number, each in enumerate(record.trials) if each.state == "pruned"]
    assert pruned and all(read_metrics(f"found/trials/trial-{number}")[-1]["step"] < 320 for number in pruned)
    assert (
        result.score.mean == pytest.approx(-((result.settings["env.x"] - 3) ** 2), abs=1e-5) and result.score.mean > -2
    )
    with pytest.raises(hotlap.ConfigError, match="a sweep of another function"):
        hotlap.sweep(lambda **env: hill(**env, bonus=1.0), space, trials=20, **TINY, **shared)
    hotlap.resume("found", lambda **env: hill(**env), trials=22, quiet=True)
    later = Sweep.read("found").trials
    assert len(later) == 22 and [each.settings for each in later[:20]] == [each.settings for each in record.trials]


@pytest.mark.slow
def test_a_mended_sweep_goes_on_and_scores_its_finalists_in_the_eval_env_of_its_last_stage(command):
    last = {"name": "second", "init": "previous", "eval_env": "experiment_toys:plain_hill"}
    file = {"target": "experiment_toys:hill", **SMALL, "steps": 32, "stages": [{"name": "first"}, last]}
    Path("a.yaml").write_text(dump_yaml(file))
    Path("broken").touch()
    done = command("sweep", "a.yaml", "env.bonus=10,20", "trials=2", "finalists=1", "seeds=[1]", "jobs=1", "out=found")
    assert done.returncode == 1 and "To go on: hotlap resume found" in done.stderr
    Path("broken").unlink()
    assert hotlap.resume("found", quiet=True).score.mean == -9
    assert [each.scores[-1] for each in Sweep.read("found").trials] == [-9, -9]
    Path("found/best.yaml").write_text("edited")
    assert command("resume", "found").returncode == 0 and Path("found/best.yaml").read_text() == "edited"


def test_earlier_finalists_still_compete_after_more_trials():
    outcomes = [(1, 5.0, [5.0]), (2, 4.0, [9.0]), (3, 3.0, [None]), (4, 7.0, []), (1, 8.0, []), (5, 6.0, [])]
    trials = [
        Trial(settings={"x": x}, state="complete", scores=[own], fresh_scores=fresh) for x, own, fresh in outcomes
    ]
    assert _finalists(trials, 2) == [0, 3, 1]


@pytest.mark.slow
@pytest.mark.parametrize("again", ["the same command", "resume"])
def test_a_sweep_survives_kill(command, again):
    call = ["sweep", "experiment_toys:hill", *TINY_ARGUMENTS, "env.x=0.0..6.0", "env.pause=0.002", "steps=320"]
    call += ["trials=6", "finalists=1", "jobs=2", "eval_episodes=1", "out=found"]
    process = start(*call)
    while not Sweep.is_in("found") or sum(each.state != "running" for each in Sweep.read("found").trials) < 2:
        assert process.poll() is None, finish(process).stderr
        time.sleep(0.02)
    started = descendants(process.pid)
    process.send_signal(signal.SIGKILL)
    assert finish(process).returncode == -9 and gone(started)
    before = Sweep.read("found").trials
    assert command(*(["resume", "found"] if again == "resume" else call)).returncode == 0
    after = Sweep.read("found").trials
    assert len(after) == 6 and {each.state for each in after} <= {"complete", "pruned"}
    assert len({each.settings["env.x"] for each in after}) == 6 and Path("found/best.yaml").is_file()
    for old, new in zip(before, after, strict=False):
        assert old.settings == new.settings and old.state in ("running", new.state)


@pytest.mark.parametrize(
    ("call", "space", "message"),
    [
        ({}, {"model.encoder": ["a:B", "a:C"]}, "repeat the `hotlap sweep` command"),
        ({"model": {"encoder": "a:B"}}, {"model": [{"hidden": [4]}, {"hidden": [8]}]}, "repeat the `hotlap sweep`"),
        ({}, {"env": [{"xml_file": "./a.xml"}, {"xml_file": "./b.xml"}]}, "repeat the `hotlap sweep` command"),
        ({}, {"target": ["a.yaml", "b.yaml"]}, "can't search 'target'"),
        ({"target": None}, {}, "is damaged at 'call'"),
    ],
)
def test_someone_elses_sweep_imports_nothing(command, call, space, message):
    Path("found").mkdir()
    record = {"id": "a", "call": {"target": "gym:CartPole-v1"} | call, "space": space}
    Path("found/sweep.json").write_text(json.dumps(record))
    assert message in command("resume", "found").stderr


@pytest.mark.parametrize("link", ["trials", "trials/trial-0", "finalists/trial-0", "finalists/trial-0/seed-1"])
def test_a_sweep_writes_through_no_link(command, link):
    Path("mine").mkdir()
    Path("found", link).parent.mkdir(parents=True)
    Path("found", link).symlink_to(Path("mine").absolute())
    Sweep(id="a", call={"target": "gym:Pendulum-v1"}, space={"env.g": "8.0..12.0"}).write(Path("found"))
    assert f"{link} is a link" in command("resume", "found").stderr and not list(Path("mine").iterdir())


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("algo.lr=1e-2..1e-4", "the first number must be the smaller"),
        ("algo.lr=1e-4..", "expected two numbers"),
        ("env.g=1...3", "expected two numbers"),
        ("env.g=1..2..3", "expected two numbers"),
        ("env.g=1..fast", "expected two numbers"),
        ("algo.lr=1e-4..1e-3,0.1", "among its choices"),
        ("algo.epochs=2,4,2", "given twice"),
        ("env.g=10,000", "For one number, give env.g=10000"),
        ("algo.lrr=1e-4..1e-2", "Did you mean 'algo.lr'"),
        ("seed=1,2", "can't search 'seed'"),
        ("trials=0", "for 'trials'"),
    ],
)
def test_mistakes_are_refused_at_once(command, argument, message):
    done = command("sweep", "gym:Pendulum-v1", argument, "out=found")
    assert done.returncode == 2 and message in done.stderr and not Path("found").exists()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"algo.gamma": "0.9..1.5"}, "Bad value 1.5 for 'algo.gamma'"),
        ({"algo.lr": "1e-4..1e-2", "algo.optimizer": ["adam", "sgd"]}, "Bad value 'sgd' for 'algo.optimizer'"),
        ({"env.centre": [1, 2]}, "Did you mean 'env.center'"),
        ({"algo.target_kl": "0.005..0.05"}, "has no effect"),
        ({"model.hidden": [64, 128]}, "its brackets are needed"),
    ],
)
def test_every_value_is_tried_before_any_trial(space, message):
    with pytest.raises(hotlap.ConfigError, match=message):
        rehearsed("toys:Aim", space, num_envs=4)


def test_a_range_takes_the_kind_of_its_setting_and_may_depend_on_another():
    space = {"algo.entropy_coef": "0..1", "algo.epochs": "2..8", "algo.schedule": ["linear", "adaptive"]}
    plan = rehearsed("toys:Aim", space | {"algo.target_kl": "0.005..0.05"}, num_envs=4)
    assert not plan.space["algo.entropy_coef"].is_whole and plan.space["algo.epochs"].is_whole
    assert plan.untuned == {"algo.entropy_coef": 0, "algo.epochs": 5, "algo.schedule": "linear", "algo.target_kl": 0.01}


@pytest.mark.parametrize(
    "name", ["ppo", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sac", "td3", "dqn", "pqn"))]
)
def test_the_usual_space_leaves_out_what_is_given_and_holds_the_defaults(name):
    target = "toys:Constant" if name in ("dqn", "pqn") else "toys:Aim"
    plan = rehearsed(target, {}, algo={"name": name, "gamma": 0.5}, num_envs=4, model={"hidden": [4]})
    assert plan.space.keys() == CONFIGS[name].search_space.keys() - {"algo.gamma"}
    assert plan.untuned["algo.lr"] == CONFIGS[name]().lr


def test_the_first_trial_has_the_value_of_the_file():
    Path("a.yaml").write_text(dump_yaml({"target": "toys:Aim", "num_envs": 4, "algo": {"lr": 0.002, "epochs": "2..8"}}))
    call, space, _ = _divided("a.yaml", {}, {"algo.lr": "1e-4..1e-2"})
    assert Rehearsal(call, space)(None).untuned == {"algo.epochs": 5, "algo.lr": 0.002}
    assert _divided("a.yaml", {}, {"imitate": True})[0].values["imitate"] == {}


def test_a_file_with_stages_takes_its_ranges_from_the_call():
    stages = [{"name": "first", "steps": 64}, {"name": "second", "init": "previous", "algo": {"gamma": 0.5}}]
    Path("a.yaml").write_text(dump_yaml({"target": "toys:Aim", "stages": stages}))
    call, space, _ = _divided("a.yaml", {}, {"algo.lr": "1e-4..1e-2", "earlier.first.steps": "32..64"})
    config = call.overridden({key: each.low for key, each in space.items()}).config({})
    assert (config.algo.lr, config.earlier_stages()["first"].steps) == (1e-4, 32) and "algo.gamma" in call.given_keys()
    Path("a.yaml").write_text(dump_yaml({"target": "toys:Aim", "env": {"center": "0..3"}, "stages": stages}))
    with pytest.raises(hotlap.ConfigError, match=r"give the range 0\.\.3 in the call"):
        _divided("a.yaml", {}, {})


def test_a_branch_is_rehearsed_with_its_checkpoint():
    hotlap.train("toys:Aim", **TINY, steps=32, out="old")
    with pytest.raises(hotlap.ConfigError, match="network differs"):
        rehearsed("toys:Aim", {"model.hidden": [[16], [8]]}, branch="old")


def test_an_error_in_the_users_code_is_told_with_its_cause_and_the_values():
    def make(level=1):
        raise ValueError(f"no level {level}\n  in this world")

    with pytest.raises(ValueError, match=r"the sweep was trying env\.level=1") as raised:
        rehearsed(make, {"env.level": [1, 2]})
    assert gist(hotlap.RunError("".join(traceback.format_exception(raised.value)))) == "ValueError: no level 1"
    assert Call({"target": make, "steps": 1}).as_file() == {"target": None, "steps": 1}


def test_a_choice_cannot_steer_the_terminal():
    Display(shown := io.StringIO()).say(written({"env.level": "\x1b[2J"}))
    assert shown.getvalue() == "env.level=\\x1b[2J\n"


def test_arguments_are_divided_into_choices_and_values():
    arguments = ["a=1,2", "b=[64,64],[8]", "c=[1,2]", "d='x,y'", "e=../p", "f=p:A,p:B", "seeds=1,2", "g=1..2"]
    choices, settings = split_arguments(arguments, ["seeds"])
    assert choices == {"a": [1, 2], "b": [[64, 64], [8]], "f": ["p:A", "p:B"]}
    assert settings == {"c": [1, 2], "d": "x,y", "e": "../p", "seeds": "1,2", "g": "1..2"}


def test_ranges_are_logarithmic_over_a_decade_and_are_rounded():
    wide, narrow = read_space({"a": "1e-4..1e-3", "b": "0.99..0.999"}).values()
    assert wide.is_logarithmic and not narrow.is_logarithmic
    assert wide.rounded(0.00012345) == 0.000123 and narrow.rounded(0.9934567) == 0.99346


def test_a_small_space_is_listed_whole():
    space = {"a": Range(1, 2), "b": Choices(("x", "y"))}
    assert sorted((each["a"], each["b"]) for each in grid(space, 4, 0)) == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]
    assert grid(space, 3, 0) is None and grid({"a": Range(1.0, 2.0)}, 100, 0) is None


def test_the_search_closes_in_and_knows_which_key_mattered():
    space, trials = {"x": Range(-10.0, 10.0), "idle": Range(0.0, 1.0)}, []
    with quiet_optuna():
        search = Search(space, [], 0, 1)
        for number in range(40):
            settings = search.ask()
            trials.append(Trial(settings=settings, state="complete", scores=[-abs(settings["x"] - 3)]))
            search.tell(number, trials[-1])
        importance = search.importance(trials)
    # At random, half of the draws would miss by 5 or more.
    assert statistics.median(each.scores[0] for each in trials[20:]) > -3.5 and importance["x"] > 0.7


def test_a_rebuilt_search_prunes_beneath_the_median_but_not_early_or_at_the_end():
    trials = [Trial(settings={"x": x}, state="complete", scores=[x] * 10) for x in (1.0, 2.0, 3.0, 4.0)]
    with quiet_optuna():
        search = Search({"x": Range(0.0, 5.0)}, [*trials, *[Trial(settings={"x": 0.0})] * 2], 0, 10)
        assert [search.should_prune(4, count, 2.4) for count in range(1, 11)] == [False] * 2 + [True] * 7 + [False]
        assert not any(search.should_prune(5, count, 2.6) for count in range(1, 11))
