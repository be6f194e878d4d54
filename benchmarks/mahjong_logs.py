"""The time to the first update, and the memory, of imitating few and many hands of MJAI logs."""

import argparse
import gzip
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import psutil
from common import describe_machine, print_header, print_row

import hotlap

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from mahjong_games import as_lines, play


def write_logs(folder: Path, games: list[list[dict]], hands: int) -> int:
    """Repeat the games, one to a file, until there are that many hands. Return the number of files."""
    packed = [
        (gzip.compress(as_lines(log).encode()), sum(each["type"] == "start_kyoku" for each in log)) for log in games
    ]
    folder.mkdir()
    for number, (content, count) in enumerate(cycle(packed), start=1):
        (folder / f"{number}.mjson.gz").write_bytes(content)
        hands -= count
        if hands <= 0:
            return number


def imitate(logs: Path, out: Path, steps: int) -> tuple[float, float]:
    """Return the seconds until the first update, and the most gigabytes that all processes held together."""
    started, readings, learner = time.perf_counter(), [], psutil.Process()

    def watch(metrics: dict) -> None:
        held = sum(each.memory_info().rss for each in (learner, *learner.children(recursive=True)))
        readings.append((time.perf_counter() - started, held / 1e9))

    settings = {"algo": "bc", "env": {"logs": str(logs)}, "compile": "off", "steps": steps}
    hotlap.train("mahjong", **settings, out=out, callback=watch, quiet=True)
    return readings[0][0], max(held for _, held in readings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hands", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--steps", type=int, default=30_000)
    arguments = parser.parse_args()
    describe_machine()
    games = [play(seed, mode="half")[1] for seed in range(30)]
    print_header("Hands", "Files", "First update", "Memory")
    for hands in arguments.hands:
        with tempfile.TemporaryDirectory() as folder:
            files = write_logs(logs := Path(folder, "logs"), games, hands)
            seconds, held = imitate(logs, Path(folder, "run"), arguments.steps)
        print_row(f"{hands:,}", f"{files:,}", f"{seconds:.0f} s", f"{held:.2f} GB")
