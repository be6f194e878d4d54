import io
import itertools
import json
from collections import Counter
from functools import partial
from random import Random

import pytest
import torch
from mahjong_games import StackedTable, caller, play, restless
from mjai_referee import as_seen, refereed

import hotlap
from hotlap import ConfigError
from hotlap.deploy.agent import guarded_control
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy
from hotlap.tasks.mahjong.bots import greedy
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.features import KAN, PASS, RIICHI, WIN, encode
from hotlap.tasks.mahjong.mjai.bot import Bot, serve
from hotlap.tasks.mahjong.mjai.following import FollowedHand
from hotlap.tasks.mahjong.mjai.messages import ProtocolError, events_in
from hotlap.tasks.mahjong.recipes import make_mahjong_env

TINY = {
    "workers": 0,
    "num_envs": 2,
    "imitate": False,
    "steps": 1,
    "algo": {"horizon": 4, "minibatches": 1, "anchor": 0},
}


@pytest.fixture(scope="module")
def policy():
    """Untrained, so that every plane sways its moves, but keen on riichi, kans and wins."""
    spec = make_mahjong_env(MahjongConfig(features="efficiency"), 1).spec.model_copy(update={"masked": True})
    made = build_policy(spec, hotlap.ModelConfig(hidden=(16,), normalize_obs=False), Networks(), 0).requires_grad_(
        False
    )
    *_, bias = made.head.parameters()
    bias[[RIICHI, *range(KAN, WIN + 2)]] += 5
    return made


def moves_of(policy):
    def move(table):
        planes, info = table.observe()
        mask = torch.tensor(info["action_mask"])[None]
        return int(guarded_control(policy, {"obs": torch.from_numpy(planes)[None]}, mask=mask)[0])

    return move


def asking(bot):
    return lambda line: bot.reply(line.encode())


@pytest.mark.parametrize("arrays", [False, True])
def test_its_replies_are_legal_complete_and_the_moves_that_it_makes_in_process(policy, arrays):
    ask, kinds = asking(Bot(policy)), Counter()
    kinds.update(refereed(ask, moves_of(policy), 1 + arrays, "east", arrays)[0])
    for seed in range(40, 80):
        kinds.update(refereed(ask, moves_of(policy), seed, "single", arrays, StackedTable, restless)[0])
    assert kinds.keys() >= {"dahai", "none", "reach", "hora", "pon", "chi", "ankan"}, kinds


@pytest.fixture(scope="module")
def log():
    return play(3, mode="east")[1]


def test_it_needs_only_its_own_tiles_and_can_count_the_scores(policy, log):
    def replies(events, seat=None):
        bot = Bot(policy, seat)
        return [bot.reply(json.dumps(event).encode()) for event in events]

    seen = [as_seen(event, 2) for event in log]
    without_scores = [
        {key: value for key, value in event.items() if key not in ("scores", "kyotaku")} for event in seen
    ]
    assert replies(seen) == replies(log, 2) == replies(without_scores)
    counting = Bot(policy)
    for event, full in zip(without_scores, seen, strict=True):
        counting.reply(json.dumps(event).encode())
        assert event["type"] != "start_kyoku" or (counting._scores, counting._sticks) == (
            full["scores"],
            full["kyotaku"],
        )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"type": "dah', "not one whole JSON event"),
        (b"\xff\xfe{}", "not one whole JSON event"),
        (b'{"a":' * 5000, "not one whole JSON event"),
        (b'{"type": "dahai", "actor": 0, "pai": "11m"}', "'11m' in 'pai' is not a tile"),
        (b'{"type": "tsumo", "actor": 7, "pai": "?"}', "bad 'actor'"),
        (b'{"actor": 0}', "no 'type'"),
        (b"12", "not of MJAI"),
    ],
)
def test_a_line_that_cannot_be_read_changes_nothing(policy, log, line, cause):
    bots = [Bot(policy, 0), Bot(policy, 0)]
    for bot in bots:
        bot.reply(json.dumps(log[:2]).encode())
    with pytest.raises(ProtocolError, match=cause):
        bots[0].reply(line)
    first, second = (bot.reply(json.dumps(log[2]).encode()) for bot in bots)
    assert first == second and first["type"] == "dahai"


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"type": "tsumo", "actor": 0, "pai": "1m"}, "not seat 0's turn to draw"),
        ({"type": "dahai", "actor": 2, "pai": "1m"}, "not seat 2's turn"),
        ({"type": "pon", "actor": 1, "consumed": ["E", "E"]}, "no discard to call"),
        ({"type": "ankan", "actor": 0, "consumed": ["E"] * 4}, "does not hold E E E E"),
        ({"type": "ankan", "actor": 0, "consumed": ["E", "S"]}, "make no ankan"),
        ({"type": "kakan", "actor": 0, "pai": "E"}, "no pon of E"),
        ({"type": "reach_accepted", "actor": 0}, "no riichi to pay for"),
        ([{"type": "none"}, {"type": "tsumo", "actor": 7, "pai": "?"}], "event 2: .* bad 'actor'"),
    ],
)
def test_after_an_impossible_event_it_makes_no_move_until_the_next_deal(policy, log, event, cause):
    bot = Bot(policy, 0)
    move = bot.reply(json.dumps(log[:3]).encode())
    with pytest.raises(ProtocolError, match=cause):
        bot.reply(json.dumps(event).encode())
    with pytest.raises(ProtocolError, match="before the next start_kyoku"):
        bot.reply(json.dumps(log[3]).encode())
    assert bot.reply(json.dumps(log[3:5] + log[1:3]).encode()) == move


def test_a_lost_event_is_noticed_or_leaves_the_reply_legal(policy, log):
    end = next(number for number, event in enumerate(log) if event["type"] == "end_kyoku")
    for lost in (number for number in range(2, end - 3) if log[number]["type"] in ("tsumo", "dahai")):
        with pytest.raises(ProtocolError):
            Bot(policy, 0).reply(json.dumps(log[:lost] + log[lost + 1 : end]).encode())


def masks_agree(table, seat, choose):
    """Play a hand, and require the same legal moves from following it as the engine gives. Return those masks."""
    hand, told, masks = None, 0, []
    while not table.over:
        if table.seat == seat:
            for event in events_in(json.dumps(table.engine.mjai_log[told:]).encode()):
                if event["type"] == "start_kyoku":
                    hand = FollowedHand(event, seat)
                elif hand is not None:
                    decision = hand.follow(event)
            told = len(table.engine.mjai_log)
            assert decision.mask == table.mask
            assert (encode(decision.view, decision.view.hand, table.mask, "shanten") == table.observe()[0]).all()
            masks.append(table.mask)
        table.play(choose(table))
    return masks


def shy(table, random):
    """Greedy, but it lets most winning discards go by."""
    return PASS if table.mask[PASS] and random.random() < 0.7 else greedy(table, random)


def test_missed_wins_and_robbed_kans_give_the_engines_legal_moves():
    robbed = declined = 0
    for (seed, bot), seat in itertools.product([(27, caller), *((seed, shy) for seed in range(25))], range(4)):
        (table := StackedTable(MahjongConfig())).start(seed)
        masks = masks_agree(table, seat, partial(bot, random=Random(seed)))
        robbed += ("kakan", "hora") in itertools.pairwise(event["type"] for event in table.engine.mjai_log)
        declined += sum(mask[WIN] for mask in masks[:-1])
    assert robbed and declined > 10


def test_a_greeting_is_answered_and_an_event_that_is_only_told_is_not(policy, log):
    ask = asking(Bot(policy, 0))
    assert ask('{"type": "hello", "protocol": "mjsonp"}')["type"] == "join"
    assert ask(json.dumps([*log[:2], log[2] | {"can_act": False}])) == {"type": "none"}


def test_the_seat_must_be_known_and_its_tiles_shown(policy, log):
    for seat, events, cause in [
        (None, log[:1], "the seat is not known"),
        (1, [as_seen(log[0], 2)], "seat is 2, but --seat says 1"),
        (1, [as_seen(log[1], 2)], "tiles of seat 1 are hidden"),
    ]:
        with pytest.raises(ProtocolError, match=cause):
            Bot(policy, seat).reply(json.dumps(events).encode())


def test_serving_a_run_answers_every_line_and_reports_the_first_bad_one(log, command):
    hotlap.train("mahjong", **TINY, quiet=True, out="run")
    lines, replies = [json.dumps(log[:2]), "", "oops", "x" * 3_000_000, json.dumps(log[2])], []
    with pytest.raises(ConfigError, match="Line 3: this is not one whole JSON"):
        serve("run", 0, "last", io.BytesIO("\r\n".join(lines).encode("utf-8-sig")), replies.append)
    assert [json.loads(each)["type"] for each in replies] == ["none", "error", "error", "dahai"]
    assert "Line 4: a line may have 1 MiB" in replies[2]
    hotlap.train("gym:CartPole-v1", steps=1, algo={"horizon": 4}, quiet=True, out="other")
    assert "needs a run of one of the mahjong recipes" in command("mjai", "other").stderr
