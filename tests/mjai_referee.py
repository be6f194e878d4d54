"""The engine as the referee of games in which one seat is played over MJAI."""

import json
import time
from random import Random

from mahjong_games import caller

from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.table import MahjongTable

FIELDS = {"dahai": "pai tsumogiri", "kakan": "pai consumed", "ankan": "consumed", "hora": "target pai"}
FIELDS |= dict.fromkeys(("chi", "pon", "daiminkan"), "target pai consumed") | {"reach": "", "ryukyoku": ""}


def as_seen(event, seat):
    if event["type"] == "start_game":
        return event | {"id": seat}
    if event["type"] == "start_kyoku":
        return event | {"tehais": [hand if each == seat else ["?"] * 13 for each, hand in enumerate(event["tehais"])]}
    return event | {"pai": "?"} if event["type"] == "tsumo" and event["actor"] != seat else event


def refereed(ask, in_process, seed, mode, arrays, kind=MahjongTable, others=caller):
    """Play a game, and fail at a reply that is illegal, incomplete, or not the move that `in_process(table)` makes.

    `ask` takes a line and returns the reply. Return the types of the replies, and the seconds that each took.
    """
    table, seat, random = kind(MahjongConfig(mode=mode, features="efficiency")), seed % 4, Random(seed)
    table.keeps_log = True
    table.start(seed)
    told, kinds, seconds = 0, [], []

    def tell():
        nonlocal told
        events = [as_seen(each, seat) for each in table.engine.mjai_log[told:]]
        told += len(events)
        for line in [events] if arrays else events:
            started = time.perf_counter()
            reply = ask(json.dumps(line))
            seconds.append(time.perf_counter() - started)
            assert reply["type"] != "error", reply
            yield reply

    while not table.over:
        if table.seat != seat:
            table.play(others(table, random))
            continue
        *earlier, reply = tell()
        log, view = table.engine.mjai_log, table.view
        assert all(each == {"type": "none"} for each in earlier), (earlier, log[-len(earlier) - 3 :])
        if reply != {"type": "none"}:
            assert reply.keys() == {"type", "actor", *FIELDS[reply["type"]].split()} and reply["actor"] == seat, reply
            assert reply.get("target", log[-1].get("actor")) == log[-1].get("actor")
            drawn = log[-1 - (log[-1]["type"] == "reach")]
            assert not reply.get("tsumogiri") or (drawn["type"], drawn["pai"]) == ("tsumo", reply["pai"])
        action = view.select_action_from_mjai(reply)
        assert action is not None, reply
        assert action.encode() == in_process(table), reply
        kinds.append(reply["type"])
        table.play(action.encode())
    assert all(each == {"type": "none"} for each in tell())
    return kinds, seconds
