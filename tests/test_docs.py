"""The manual's commands and snippets. Those of extending.md and exports.md are run beside their features' tests."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TINY, finish, slow, start

import hotlap
import hotlap.locomotion
from hotlap.algos.registry import CONFIGS
from hotlap.config.configuring import configure
from hotlap.config.overrides import parse_overrides

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SAVED_AS = re.compile(r"(?:Save this as|This) `(\w+\.\w+)`")
SHORTER = {"train": "steps=1 compile=off", "eval": "--episodes 2", "profile": "--seconds 0.1 compile=off"}
SHORTER_TASKS = {
    "sweep": "steps=1 compile=off trials=2 finalists=1 eval_episodes=1",
    "train atari": "num_envs=2 algo.horizon=8 env.max_frames=40",
    "train go1-walk": "num_envs=8",
    "train go2-walk": "num_envs=8",
    "train go1-rough": "num_envs=8 earlier.teacher.steps=1 earlier.teacher.num_envs=8",
    "train g1-track": "num_envs=8",
    "play runs/track": "env.episode_seconds=0.1",
    "play runs/rough": "env.episode_seconds=0.1",
    "train my_task": "num_envs=8",
    "train drive": "num_envs=2 env.towns=2",
    "train mahjong": "workers=0 num_envs=4 algo.horizon=16",
    "train mahjong-league": "env.mode=single",
    "profile mahjong": "num_envs=4 algo.horizon=16",
    "play runs/go1": "env.episode_seconds=0.1",
    "play runs/crawler": "env.episode_seconds=0.1",
    "play runs/city": "env.towns=1 env.trip_seconds=1",
    "play runs/drive": "env.towns=1 env.trip_seconds=1",
}
USERS_CODE = """
import numpy as np
import toys

def make_env(level=1):
    return toys.Aim()

def expert(obs):
    return np.zeros((len(obs), 2), np.float32)
"""
USERS_SETS = """
import gymnasium as gym

class Room(gym.Env):
    walls = gym.spaces.Box(0, 2, (4, 3), int)
    camera = gym.spaces.Box(0, 255, (3, 16, 16), "uint8")
    observation_space = gym.spaces.Dict(neighbours=walls, walls=walls, camera=camera)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, True, False, {}

make_env = Room
"""


def blocks(page):
    """Each fenced block's language and text, and the name that the prose before it gives it, if any."""
    pieces = PAGES[page].read_text(encoding="utf-8").split("```")
    for prose, block in zip(pieces[::2], pieces[1::2], strict=False):
        language, _, text = block.partition("\n")
        yield language, text, next(iter(SAVED_AS.findall(prose)), None)


def commands(text):
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("hotlap ")]


def shortened(words):
    line = " ".join(words)
    extra = SHORTER.get(words[0], "").split()
    extra += [word for head, more in SHORTER_TASKS.items() if line.startswith(head) for word in more.split()]
    if words[0] == "train" and ("imitate." in line or ("mahjong" in line and not re.search("=off|=bc", line))):
        extra.append("imitate.steps=1")
    replaced = {word.partition("=")[0] for word in extra if "=" in word}
    words = [str(path) for word in words for path in (sorted(Path().glob(word)) if "*" in word else [word])]
    return [word for word in words if word.partition("=")[0] not in replaced] + extra


def provide(page):
    """What the page expects its reader to have."""
    Path("my_package").mkdir()
    Path("my_package/envs.py").write_text(USERS_CODE)
    Path("my_envs.py").write_text(USERS_SETS if page == "networks.md" else USERS_CODE)
    Path("my_robots.py").write_text("from test_rsl_rl import Robots as make_env")
    if page == "imitation.md":
        hotlap.train("go1-walk", **TINY, steps=1, compile="off", out="runs/go1")
    if page == "reports.md":
        hotlap.train("gym:CartPole-v1", **TINY, steps=1, out="runs/cartpole")
    if page == "driving.md":
        from roads import scene, vehicle

        Path("my-maps").mkdir()
        Path("my-maps/street.json").write_text(scene(vehicle((0, 0), (3, 0), speed=10)))
    if page == "mahjong.md":
        from test_mahjong import played

        Path("my-logs").mkdir()
        Path("my-logs/game.mjson").write_text(played(5).log())


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("my_package", "my_package.envs", "my_envs", "my_robots", "my_terms", "corridor"):
        sys.modules.pop(name, None)


def follow(page, command, shorten=shortened):
    provide(page)
    printed, names = [], {"__name__": "__main__"}  # A page's blocks build on one another, as in one script.
    for language, text, name in blocks(page):
        if name:
            Path(name).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(re.sub(r"steps=500_000", "steps=1", text), names)
        for words in commands(text):
            # MuJoCo picks its way to draw when it is imported, so a robot's film needs a process of its own.
            fresh = words[0] == "play" and page in ("locomotion.md", "own-robot.md", "terrain.md", "tracking.md")
            result = finish(start(*shorten(words))) if fresh else command(*shorten(words))
            if result.returncode and re.search("OpenGL|EGL", result.stderr):
                pytest.skip("needs OpenGL")
            assert result.returncode == 0, (words, result.stdout, result.stderr)
            printed.append(result.stdout)
    return "".join(printed)


QUICK = ("README.md", "usage.md", "environments.md", "migrating.md", "networks.md", "ppo.md", "off-policy.md")
QUICK += ("concepts.md", "classic.md", "imitation.md", "reports.md", "compilation.md", "algorithms.md")
QUICK += ("runs.md", "callbacks.md", "metrics.md", "symmetry.md", "exploration.md")
SLOW = (
    "adapters.md",
    "driving.md",
    "city.md",
    "games.md",
    "locomotion.md",
    "mahjong.md",
    "own-robot.md",
    "profiling.md",
)
SLOW += ("logs.md", "workers.md", "index.md", "evaluation.md", "experiments.md", "goals.md")
SLOW += ("atari.md", "terms.md", "hardware.md", "terrain.md", "tracking.md")
ELSEWHERE = ("quickstart.md", "scaling.md", "extending.md", "exports.md")


@pytest.mark.parametrize("page", [*QUICK, *map(slow, SLOW)])
def test_a_page_can_be_followed(page, command):
    follow(page, command)
    assert list(Path().glob("runs/*/metrics.jsonl")) or Path("trace.json").exists()


def test_no_page_with_something_to_run_is_left_out():
    running = {page for page in PAGES for language, text, _ in blocks(page) if language == "python" or commands(text)}
    assert running == {*QUICK, *SLOW, *ELSEWHERE}


def test_the_quick_start_gives_what_it_says(command, capsys):
    printed = follow("quickstart.md", command, lambda words: shortened(words) if "gym:Acrobot-v1" in words else words)
    assert re.search(r"return_mean +500\n", printed) and capsys.readouterr().out == "[1 1]\n"
    assert all(Path(name).exists() for name in ("cartpole.mp4", "report.html", "runs/cartpole/policy.onnx"))


def test_commands_for_many_gpus_or_a_cluster_have_valid_settings():
    """This only reads them, so it contacts nothing."""
    trainings = [words for _, text, _ in blocks("scaling.md") for words in commands(text)]
    configs = [configure(target, parse_overrides(settings))[0] for _, target, *settings in trainings]
    assert [(config.learners, config.workers) for config in configs] == [(8, 0), (1, 200), (8, 0), (1, 200)]


def test_the_yaml_example_is_a_target():
    (text,) = (text for language, text, _ in blocks("settings.md") if language == "yaml")
    Path("run.yaml").write_text(text)
    config = configure("run.yaml", {})[0]
    assert (config.steps, config.algo.lr, config.model.hidden, config.env) == (10**6, 3e-4, (128, 128), {"g": 9.81})


def test_the_reference_is_up_to_date():
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["reference"]()
    assert written == PAGES["reference.md"].read_text(encoding="utf-8"), "Run `make docs`."


@pytest.mark.parametrize("algo", CONFIGS)
def test_the_reference_has_every_setting_of_an_algorithm(algo):
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["reference"]()
    assert set(CONFIGS[algo].model_fields) - {"name"} <= set(re.findall(r"^\| `algo\.(\w+)[`.]", written, re.MULTILINE))


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)", PAGES["README.md"].read_text(encoding="utf-8"))
    assert set(linked) == set(PAGES) - {"README.md"}


def test_the_readmes_links_lead_somewhere():
    """MkDocs checks those of the other pages."""
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES["README.md"].read_text(encoding="utf-8")):
        linked = ROOT / (file or "README.md")
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file


def test_the_api_page_has_every_public_name_once():
    written = runpy.run_path(str(ROOT / "docs/hooks.py"))["api_sections"]()
    public = [*hotlap.__all__, *(f"locomotion.{name}" for name in hotlap.locomotion.__all__)]
    assert sorted(re.findall(r"^::: hotlap\.(\S+)$", written, re.MULTILINE)) == sorted(public)


def test_the_manuals_build_fails_on_broken_links_and_on_other_hosts():
    """This builds one page with the manual's own settings and hooks. A build fetches nothing that a page names."""
    Path("docs").mkdir()
    shutil.copy(ROOT / "docs/hooks.py", "docs")
    Path("mkdocs.yml").write_text(f"INHERIT: {ROOT / 'mkdocs.yml'}\nnav: [index.md]\nplugins: []")
    Path("docs/index.md").write_text("# Home\n[a](gone.md) [b](#nowhere) ![c](https://example.invalid/c.png)")
    build = subprocess.run([sys.executable, "-m", "mkdocs", "build"], capture_output=True, text=True, timeout=120)
    assert build.returncode == 1 and "Aborted with 3 warnings" in build.stdout + build.stderr, build.stderr
    assert all(cause in build.stderr for cause in ("gone.md", "#nowhere", "c.png from another host"))
