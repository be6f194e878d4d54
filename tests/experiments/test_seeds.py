import json
import re
import shutil
import signal
from pathlib import Path

import pytest
from experiment_toys import counting, fail_some
from helpers import TINY, TINY_ARGUMENTS, assert_same_state, finish, read_metrics, start, wait_for_iterations
from processes import descendants, gone
from toys import Aim

import hotlap
from hotlap.analysis.reports.sources import find_sources
from hotlap.config.configuring import configure
from hotlap.config.overrides import SettingsFile, dump_yaml, read_yaml
from hotlap.evaluation.intervals import estimate_mean
from hotlap.evaluation.scenarios import read_seeds
from hotlap.experiments.calls import Call, remember, risky
from hotlap.experiments.seeds import SeedsSettings
from hotlap.settings import validate
from hotlap.store.experiments import Seeds
from hotlap.store.spreadsheets import write_csv

BROKEN = r"(?s)2 of 4 seeds failed \(seed 2, seed 3\).*hotlap resume many.*KeyError: 'the gearbox'"


def test_seeds_repeat_alone_and_outlive_each_other(capsys):
    Path("broken").touch()
    with pytest.raises(hotlap.RunError, match=BROKEN):
        hotlap.train(
            counting, **TINY | {"quiet": False}, steps=128, seeds=range(1, 5), jobs=1, callback=fail_some, out="many"
        )
    shown = capsys.readouterr().err
    assert "seed 3 failed: Its process died from signal 9" in shown
    # Each run had a process of its own, in which the factory's four copies paid 1, 2, 3 and 4.
    assert "Mean final training return of 2 of 4 seeds: 2.5 (95% interval 2.5 to 2.5)" in shown
    assert [read_metrics(f"many/seed-{seed}")[-1]["step"] for seed in (1, 4)] == [128, 64]
    with pytest.raises(hotlap.ConfigError, match="runs inside it, such as many/seed-"):
        hotlap.train(counting, branch="many")
    # Only the runs that ended by themselves are scored.
    assert list(hotlap.evaluate("many", episodes=1)["seeds"]) == [1, 4]
    assert [run.ended_at for run in find_sources(["many"]).runs.values()] == [128, None, None, 64]

    Path("broken").unlink()
    shutil.rmtree("many/seed-4")
    agents = hotlap.resume("many", steps=160, jobs=1, quiet=True)
    assert [agent.folder for agent in agents] == [Path(f"many/seed-{seed}") for seed in range(1, 5)]
    assert all([line["step"] for line in read_metrics(agent.folder)] == [32, 64, 96, 128, 160] for agent in agents)


@pytest.mark.slow
def test_each_seed_is_repeated_bit_for_bit_by_its_config(command):
    done = command("train", "toys:Aim", *TINY_ARGUMENTS, "steps=128", "seeds=5,7", "jobs=2", "out=many")
    assert done.returncode == 0 and "up to 2 at once" in done.stdout and "95% interval" in done.stdout
    for seed in (5, 7):
        again = hotlap.train(f"many/seed-{seed}/config.yaml", quiet=True)
        assert_same_state(again._policy, hotlap.load(f"many/seed-{seed}")._policy)
    assert read_metrics("many/seed-5")[-1]["return_mean"] != read_metrics("many/seed-7")[-1]["return_mean"]
    assert set(json.loads(command("eval", "many", "--json", "--episodes", 2).stdout)["seeds"]) == {"5", "7"}
    assert command("report", "many").returncode == 0
    assert "never overwrites" in command("train", "toys:Aim", "seeds=5,7", "out=many").stderr


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_ends_all_runs_and_they_continue_as_if_it_had_not(number, status):
    process = start("train", "toys:Aim", *TINY_ARGUMENTS, "steps=3200", "seeds=1..3", "jobs=2", "out=many")
    wait_for_iterations(process, "many/seed-2", 3)
    started = descendants(process.pid)
    process.send_signal(number)
    assert finish(process).returncode == status and gone(started) and not Path("many/seed-3").exists()
    for seed, agent in enumerate(hotlap.resume("many", quiet=True), 1):
        assert_same_state(agent._policy, hotlap.train("toys:Aim", **TINY, steps=3200, seed=seed)._policy)


@pytest.mark.slow
def test_a_function_without_a_name_is_given_again():
    assert len(hotlap.train(lambda: Aim(), **TINY, steps=32, seeds=[1, 2], out="many")) == 2
    shutil.rmtree("many/seed-2")
    with pytest.raises(hotlap.ConfigError, match="Pass it again from Python"):
        hotlap.resume("many", steps=64)
    agents = hotlap.resume("many", lambda: Aim(), steps=64, quiet=True)
    assert [read_metrics(agent.folder)[-1]["step"] for agent in agents] == [64, 64]


@pytest.mark.slow
def test_a_mistake_that_needs_the_environment_leaves_nothing(command):
    done = command("train", "toys:Aim", "env.centre=1", "seeds=1,2,3", "out=many")
    assert done.returncode == 2 and "Did you mean 'env.center'" in done.stderr and not Path("many").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seeds=3", r"write 1..3 for that many seeds, or \[3\]"),
        ("seeds=1,2,1", "given twice"),
        ("seeds=1,-2", "for 'seeds'"),
        ("seeds=1,two", "for 'seeds'"),
        ("seeds=3..1", "from 1 to 500 seeds"),
        ("seeds=1..1000000000000", "from 1 to 500 seeds"),
        ("seeds=1,2 seed=3", "either seed or seeds"),
        ("jobs=2", "list their seeds"),
        ("seeds=1,2 jobs=0", "for 'jobs'"),
        ("seeds=1,2 algo.lrr=1", "Did you mean 'algo.lr'"),
    ],
)
def test_mistakes_are_refused_at_once(command, arguments, message):
    done = command("train", "gym:CartPole-v1", *arguments.split(), "out=many")
    assert done.returncode == 2 and re.search(message, done.stderr) and not Path("many").exists()


@pytest.mark.parametrize(("override", "seed"), [({"seeds": None}, 0), ({"seed": 7}, 7)])
def test_a_file_with_seeds_can_train_one_run(override, seed):
    Path("a.yaml").write_text("target: toys:Aim\nseeds: 1..3\njobs: 2")
    assert read_yaml(hotlap.train("a.yaml", **TINY, steps=32, **override).folder / "config.yaml")["seed"] == seed


@pytest.mark.parametrize("seeds", ["1,2,3", "1, 2, 3", "1..3", [1, 2, 3], range(1, 4)])
def test_ways_to_list_seeds(seeds):
    assert validate(SeedsSettings, {"seeds": seeds}).seeds == read_seeds(seeds) == [1, 2, 3]


def test_someone_elses_folder_imports_nothing_until_its_code_is_named(command):
    Path("planted.py").write_text("open('ran', 'w')")
    Path("many").mkdir()
    record = {"id": "a", "call": {"target": "planted:make", "env": {"size": 1}, "steps": 32}, "seeds": [1]}
    Path("many/seeds.json").write_text(json.dumps(record))
    done = command("resume", "many")
    assert done.returncode == 2 and "hotlap resume many target=planted:make env.size=1" in done.stderr
    assert "can't change 'algo.lr'" in command("resume", "many", "algo.lr=0.1").stderr and not Path("ran").exists()
    Path("many/seed-1").symlink_to(Path.cwd())
    assert "seed-1 is a link" in command("resume", "many").stderr


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        ({"target": "gym:CartPole-v1", "env": {"g": 3}, "algo": {"name": "sac"}, "opponent": "self"}, []),
        ({"target": "gym:Hopper-v5", "env": {"xml_file": "a.xml"}}, ["env.xml_file"]),
        ({"target": "go1-walk", "model": {"encoder": "a:B"}, "cluster": "auto"}, ["model.encoder", "cluster"]),
        ({"target": "a.yaml", "eval_env": "a:b", "tracker": "wandb"}, ["target", "eval_env", "tracker"]),
    ],
)
def test_what_needs_trust(values, keys):
    assert [key for key, _ in risky(values)] == keys


def test_a_file_with_stages_and_its_overrides_become_one_call():
    stages = [{"name": "first", "steps": 64}, {"name": "second", "init": "previous", "steps": 96}]
    Path("a.yaml").write_text(dump_yaml({"target": "toys:Aim", "num_envs": 2, "stages": stages, "seeds": [1, 2]}))
    overrides = {"steps": 128, "env": {"center": 2.0}, "compile": "off"}
    call, own = Call.given("a.yaml", overrides, ["seeds"])
    file = SettingsFile({key: value for key, value in SettingsFile.read(Path("a.yaml")).items() if key != "seeds"})
    Path("a.yaml").unlink()
    assert own == {"seeds": [1, 2]}
    assert call.config({}).model_dump() == configure(file, overrides)[0].model_dump()
    # What `resume` changes reaches the last stage of a seed that has yet to start.
    remember(record := Seeds(**call.identity(), seeds=[1, 2]))
    assert Call.recorded(record, Path(), {"steps": 256}).config({}).steps == 256


def test_the_interval_by_hand():
    # The standard error is 1 / sqrt(3), and Student's t for two degrees of freedom is 4.30265.
    assert estimate_mean([1, 2, 3]) == pytest.approx((2, 2 - 2.48414, 2 + 2.48414), abs=1e-5)
    assert estimate_mean([4]) == (4, None, None)


def test_text_stays_text_in_a_spreadsheet():
    write_csv(Path("a.csv"), [{"=a": "=1+1", "b": -1.5}, {"=a": "x;@y", "b": float("nan"), "c": " -z"}])
    assert Path("a.csv").read_text().splitlines() == ["'=a,b,c", "'=1+1,-1.5,", "x;'@y,,' -z"]


def test_all_seeds_branch_from_one_step():
    hotlap.train("toys:Aim", **TINY, steps=64, out="old")
    call = Call({"target": "toys:Aim", "branch": "old"})
    assert call.pinned(call.config({})).values["branch"] == f"{Path('old').absolute()}:64"
