"""Make the README's pictures: films of trained runs, and a chart of the table in benchmarks.md."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import imageio_ffmpeg
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
PICTURES = DOCS / "pictures"
WALK_AHEAD = ["env.commands.forward=0.7,0.7", "env.commands.sideways=0,0", "env.commands.yaw=0.2,0.2"]
COLOURS = {"hotlap": "#d9480f", "Stable-Baselines3": "#748ffc", "rsl_rl": "#adb5bd"}


def film(runs: list[str], settings: list[str], seconds: float, framing: str, name: str) -> None:
    """The runs side by side, from their second second on. framing: ffmpeg's filters for each."""
    with tempfile.TemporaryDirectory() as scratch:
        command, graph = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-loglevel", "error"], ""
        for number, run in enumerate(runs):
            video = f"{scratch}/{number}.mp4"
            subprocess.run([sys.executable, "-m", "hotlap", "play", run, "--video", video, *settings], check=True)
            command += ["-ss", "1", "-t", str(seconds), "-i", video]
            graph += f"[{number}]{framing}[run{number}];"
        graph += "".join(f"[run{number}]" for number in range(len(runs)))
        graph += f"hstack={len(runs)}," if len(runs) > 1 else ""
        graph += "split[a][b];[a]palettegen=48[palette];[b][palette]paletteuse=dither=none"
        subprocess.run([*command, "-filter_complex", graph, PICTURES / name], check=True)


def chart() -> None:
    table = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (small|medium|large) \| ([\d.]+)k \| ([\d.]+)k \| ([\d.]+)k \|", table, re.MULTILINE)
    figure = Figure(figsize=(7.2, 1.5), dpi=100, layout="constrained")
    figure.suptitle("PPO, in thousands of steps per second on two cores", fontsize=10)
    for axes, (shape, *rates) in zip(figure.subplots(1, 3, sharey=True), rows, strict=True):
        axes.bar_label(axes.barh(list(COLOURS), [*map(float, rates)], color=COLOURS.values()), padding=2, fontsize=9)
        axes.set(xticks=[], xmargin=0.25, ylim=(2.5, -0.5), frame_on=False)
        axes.set_title(f"{shape} network", fontsize=9, loc="left")
        axes.tick_params(length=0, labelsize=9)
    figure.savefig(PICTURES / "speed.png", metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--robots", nargs="+", metavar="RUN", help="runs of walking recipes")
    parser.add_argument("--cars", metavar="RUN", help="a run of `drive`")
    arguments = parser.parse_args()
    PICTURES.mkdir(exist_ok=True)
    if arguments.robots:
        framing = "fps=12.5,crop=ih:ih,scale=200:200"
        film(arguments.robots, [*WALK_AHEAD, "env.episode_seconds=3"], 2, framing, "robots.gif")
    if arguments.cars:
        film([arguments.cars], [], 8, "fps=10,crop=iw*0.66:ih*0.44:iw*0.33:ih*0.12,scale=-2:200", "cars.gif")
    chart()
