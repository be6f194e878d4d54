import gzip
import json
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
from helpers import assert_same_state, read_metrics

pytest.importorskip("riichienv")
from mahjong_games import caller, watched

import hotlap
from hotlap import ConfigError
from hotlap.config.configuring import configure
from hotlap.tasks.mahjong import features
from hotlap.tasks.mahjong.bots import at_random, greedy, greedy_probabilities
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.logs import games_in
from hotlap.tasks.mahjong.recipes import make_mahjong_env
from hotlap.tasks.mahjong.scoring import rank
from hotlap.tasks.mahjong.table import MahjongTable

SMALL = {
    "workers": 0,
    "num_envs": 4,
    "model": {"resnet": {"blocks": 1, "channels": 8, "features": 8}},
    "compile": "off",
    "quiet": True,
}
PPO = {"horizon": 16, "minibatches": 2, "schedule": "constant"}
DQN = {"horizon": 16, "batch_size": 16, "buffer_size": 2000, "schedule": "constant"}
IMITATE = {"steps": 64, "num_envs": 4, "algo": PPO}


def played(seed, bot=greedy, watch=lambda table, move: None, **config):
    table, random = MahjongTable(MahjongConfig(**config)), Random(seed)
    table.keeps_log = True
    table.start(seed)
    while not table.over:
        watch(table, move := bot(table, random))
        assert table.mask[move]
        table.play(move)
    return table


def test_ties_share_their_ranks():
    assert [rank([30, 20, 20, 10], seat) for seat in range(4)] == [1, 2.5, 2.5, 4] and rank([5] * 4, 0) == 2.5


@pytest.mark.parametrize(("mode", "games"), [("single", 60), ("east", 6), ("half", 3)])
@pytest.mark.parametrize("bot", [greedy, caller, at_random])
def test_results_rewards_and_narration_agree_with_the_engines_log(mode, games, bot):
    for seed in range(games):
        table = played(1000 * seed, bot, mode=mode)
        events = table.engine.mjai_log
        wins, hands = [each for each in events if each["type"] == "hora"], table.log().count('"start_kyoku"')
        assert hands >= {"single": 1, "east": 1, "half": 2}[mode]
        for seat, score in enumerate(table.engine.scores()):
            won, dealt_in, *_ = table.results(seat)
            assert round(won * hands) == sum(each["actor"] == seat for each in wins)
            assert bool(dealt_in) == any(each["target"] == seat != each["actor"] for each in wins)
            assert table.returns()[seat] == pytest.approx((score - 25_000) / 10_000)
            assert table.narration(seat).count(" wins on ") == len(wins)


def test_a_game_repeats_whatever_order_the_engine_gives_claimants_in():
    (log,) = {played(1000, caller, mode="half").log() for _ in range(4)}
    assert "sanchaho" in log  # three claims on one tile


def test_the_rank_reward_comes_at_the_end_and_sums_to_zero():
    def watch(table, move):
        assert not any(table.returns())

    table = played(3, watch=watch, mode="east", reward="rank")
    assert sum(table.returns()) == pytest.approx(0) and table.returns()[np.argmax(table.scores())] == 1


def test_progress_pays_for_the_shanten_gained():
    first, last = {}, {}

    def watch(table, move):
        first.setdefault(table.seat, table.shanten)
        last[table.seat] = table.shanten

    bonus = np.subtract(played(1, watch=watch, progress=0.5).returns(), played(1).returns())
    assert bonus == pytest.approx([0.5 * (first[seat] - last[seat]) for seat in range(4)]) and bonus.any()


def test_best_discards_by_hand():
    # 123m 456m 789m 1p 2p East East North: only North leaves the hand ready.
    hand = [4 * kind for kind in range(11)] + [108, 109, 120]
    assert features.best_discards(hand, [True] * 82) == [30] and features.shanten(hand) == 0


@pytest.mark.parametrize(("name", "channels"), [("basic", 74), ("discard_history", 78), ("shanten", 80)])
def test_features_keep_the_engines_numbers_and_the_teacher_is_the_greedy_bot(name, channels):
    def watch(table, move):
        planes, info = table.observe()
        given = np.frombuffer(table.view.encode() + table.view.encode_discard_history_decay(), np.float32)
        kept = min(channels, 78)
        assert planes.shape == (channels, 34)
        assert np.abs(planes[:kept].ravel() / features.SCALES[: 34 * kept] - given[: 34 * kept]).max() < 0.02
        shares = greedy_probabilities(planes[None], info["action_mask"][None])[0]
        assert shares[move] == shares.max() and shares.sum() == pytest.approx(1)

    for seed in range(3):
        played(seed, watch=watch, features=name)


def test_greedy_breaks_ties_fairly():
    table, random = MahjongTable(MahjongConfig()), Random(0)
    table.start(0)
    counts, best = Counter(greedy(table, random) for _ in range(3000)), features.best_discards(table.hand, table.mask)
    assert len(best) > 1 and counts == pytest.approx(dict.fromkeys(best, 3000 / len(best)), rel=0.2)


def test_neighbouring_seeds_share_no_deal():
    def deals(seed):
        env = make_mahjong_env(MahjongConfig(), 20)
        env.reset(seed)
        return {tuple(table.engine.wall) for table in env.tables}

    assert deals(0) == deals(0) and len(deals(0) | deals(1)) == 40


def test_a_misspelt_mode_is_refused():
    with pytest.raises(ConfigError, match=r"env\.mode.*'single', 'east' or 'half'"):
        hotlap.train("mahjong", env={"mode": "halt"})


def test_each_worker_has_sixteen_tables_and_the_rollout_keeps_its_size():
    usual, more = configure("mahjong", {})[0], configure("mahjong", {"workers": 4})[0]
    assert (usual.num_envs, more.num_envs) == (16 * usual.workers, 64)
    assert more.algo.horizon * 64 == usual.algo.horizon * usual.num_envs


@pytest.mark.parametrize(("recipe", "algo"), [("mahjong", PPO), ("mahjong-dqn", DQN)])
def test_a_recipe_imitates_learns_and_resumes_exactly(recipe, algo):
    settings = SMALL | {"algo": algo, "imitate": IMITATE}
    whole = hotlap.train(recipe, steps=256, **settings)
    hotlap.train(recipe, steps=128, out="run", **settings)
    assert_same_state(hotlap.resume("run", steps=256, quiet=True), whole)
    assert read_metrics("run")[-1]["deadlocks"] == 0 and "auto" not in Path("run/config.yaml").read_text()


def test_the_clone_plays_like_greedy_and_can_be_watched_and_exported(command):
    algo = {"name": "bc", "lr": 0.01, "horizon": 8, "minibatches": 4}
    hotlap.train("mahjong", **SMALL | {"num_envs": 32}, algo=algo, steps=12_000, out="run")
    assert read_metrics("run")[-1]["agreement"] > 0.95
    results = json.loads(command("eval", "run", "--json", "--episodes", 200).stdout)
    assert 0.1 < results["win_rate"] < 0.3 and 0.05 < results["deal_in_rate"] < 0.3 and 2.2 < results["rank_mean"] < 2.8
    assert all(0 < results[name] < 0.1 for name in ("win_rate_sem", "deal_in_rate_sem", "rank_sem"))
    shown = command("play", "run", "--log", "hands.mjson.gz", "--episodes", 2).stdout
    assert shown.count("Final scores") == 2 == len(list(games_in(Path("hands.mjson.gz"))))
    assert command("play", "run", "--video", "hand.mp4").returncode == 2
    assert hotlap.export("run").exists()


@pytest.fixture(scope="module")
def log():
    return played(5, mode="east").log()


@pytest.mark.parametrize("algo", [{"name": "bc", **PPO}, {"name": "dqn", "cql": 1.0, "monte_carlo": True, **DQN}])
def test_learning_from_a_folder_of_logs(log, algo):
    Path("logs/more").mkdir(parents=True)
    Path("logs/a.mjson").write_text(log)
    Path("logs/more/b.json.gz").write_bytes(gzip.compress(log.encode()))
    Path("logs/notes.txt").write_text("Not a log")
    hotlap.train("mahjong", **SMALL, algo=algo, env={"logs": "logs"}, imitate=None, steps=2000, out="run")
    losses = [line.get("imitation_loss") or line["cql_loss"] for line in read_metrics("run")[1:]]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) and hotlap.evaluate("run", episodes=4)["episodes"] == 4
    with pytest.raises(ConfigError, match=r"imitate\.env"):
        hotlap.train("mahjong", **SMALL, env={"logs": "logs"})


def test_a_damaged_log_is_refused_before_there_is_a_run(log):
    Path("game.mjson").write_text(log[:3000])
    with pytest.raises(ConfigError, match=r"game\.mjson, line \d+: .*cut off"):
        hotlap.train("mahjong", **SMALL, imitate={"env": {"logs": "game.mjson"}}, out="run")
    assert not Path("run").exists()


def test_learning_from_logged_games_resumes_exactly_and_is_scored_on_whole_games(log):
    Path("game.mjson").write_text(log)
    settings = SMALL | {"algo": {"name": "bc", **PPO}, "env": {"logs": "game.mjson", "mode": "east"}}
    whole = hotlap.train("mahjong", steps=512, **settings)
    hotlap.train("mahjong", steps=256, out="run", **settings)
    assert_same_state(hotlap.resume("run", steps=512, quiet=True), whole)
    # A seat makes about 15 decisions in a hand.
    assert hotlap.evaluate("run", episodes=2)["length_mean"] > 40
    assert hotlap.evaluate("run", episodes=2, env={"mode": "single"})["length_mean"] < 40


@pytest.mark.parametrize("logs", [None, "game.mjson"])
@pytest.mark.parametrize("change", [{"mode": "east"}, {"features": "basic"}, {"reward": "rank"}, {"progress": 0.5}])
def test_each_setting_takes_effect_in_new_deals_and_in_logs(log, logs, change):
    def game(**config):
        (table,) = make_mahjong_env(MahjongConfig(logs=logs, **config), 1).tables
        table.start(0)
        random = Random(0)
        return watched(table, lambda table: greedy(table, random))

    Path("game.mjson").write_text(log)
    assert game() == game() != game(**change)
