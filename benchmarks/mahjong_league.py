"""A run of mahjong-league in duplicate half games, and as an MJAI bot whose games the engine referees."""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from common import describe_machine, print_header, print_row

import hotlap
from hotlap.deploy.agent import guarded_control

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from mjai_referee import refereed

RATES = ("win_rate", "deal_in_rate", "riichi_rate", "call_rate")


def duplicates(run: Path, opponents: list[str], games: int) -> None:
    print_header("Player", "Against", "Rank", "Points", *RATES, "Narrowing")
    for name, player in (("The run", run), ("Its clone", run / "imitation")):
        for opponent in opponents:
            found = hotlap.evaluate(player, episodes=games, opponent=opponent, env={"mode": "half"}, duplicate=True)
            means = [
                f"{found[f'{key}_mean']:.2f} ({found[f'{key}_low']:.2f} to {found[f'{key}_high']:.2f})"
                for key in ("rank", "points")
            ]
            print_row(name, opponent, *means, *(f"{found[key]:.3f}" for key in RATES), f"{found['rank_narrowing']:.2f}")


def over_mjai(run: Path, games: int) -> None:
    """Any illegal, incomplete or different reply fails an assertion of the referee's."""
    policy, kinds, seconds = hotlap.load(run)._policy, Counter(), []
    command = [sys.executable, "-m", "hotlap", "mjai", run]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bot:

        def ask(line: str) -> dict:
            print(line, file=bot.stdin, flush=True)
            return json.loads(bot.stdout.readline())

        @torch.no_grad()
        def in_process(table) -> int:
            planes, info = table.observe()
            mask = torch.tensor(info["action_mask"])[None]
            return int(guarded_control(policy, {"obs": torch.from_numpy(planes)[None]}, mask=mask)[0])

        ask('{"type": "none"}')  # This waits until the process has started.
        for game in range(games):
            own, times = refereed(ask, in_process, 7919 * game, "half", arrays=game % 8 < 4)
            kinds.update(own)
            seconds += times
    print(f"\n{games} games, {kinds.total():,} decisions: {dict(kinds)}")
    usual, most = 1000 * np.quantile(seconds, [0.99, 1])
    print(f"Replies took {usual:.1f} ms at the 99th percentile, and {most:.1f} at most.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="from `hotlap train mahjong-league`")
    parser.add_argument("--opponents", nargs="*", default=["greedy"], help="bots or runs")
    parser.add_argument("--games", type=int, default=1000)
    parser.add_argument("--mjai-games", type=int, default=200)
    arguments = parser.parse_args()
    describe_machine()
    torch.set_num_threads(1)
    if arguments.opponents:
        duplicates(arguments.run, arguments.opponents, arguments.games)
    if arguments.mjai_games:
        over_mjai(arguments.run, arguments.mjai_games)
