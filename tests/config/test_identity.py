import os
import re
import runpy
import subprocess
import sys
import threading
from argparse import Namespace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from hotlap.config.identity import describe_factory

SCRIPT = """
import argparse, dataclasses, enum, functools, logging, os, sys
import gymnasium as gym, numpy as np
from hotlap.config.identity import describe_factory

args = argparse.Namespace(gravity=float(sys.argv[1]), out=f"runs/{os.getpid()}")
seed, NAMES, log = os.getpid(), {"a", "b", "c", "d"}, logging.getLogger("mine")
Mode = enum.Enum("Mode", "EASY HARD")

@dataclasses.dataclass
class Options:
    mode: Mode = Mode.EASY

@functools.cache
def table():
    return np.arange(3) * args.gravity

class Mine(gym.Env):
    random = np.random.default_rng(seed)

    def __init__(self, options=Options()):
        super().__init__()
        log.info("%s", [name for name in NAMES if name in {"a", "x", "y"}], np.random.rand(seed % 2))

    @property
    def table(self):
        return table()

print(describe_factory(lambda: gym.make("Pendulum-v1", g=args.gravity)), describe_factory(Mine), sep="\\n")
args.gravity += 1
print(describe_factory(lambda: gym.make("Pendulum-v1", g=args.gravity)), describe_factory(Mine), sep="\\n")
"""


def make(*_, **__):
    return gym.make("CartPole-v1")


def closing_over(value):
    return lambda: make(value)


def test_a_scripts_factories_have_the_same_labels_in_every_process(monkeypatch, capsys):
    Path("train.py").write_text(SCRIPT)
    Path("moved.py").write_text("\n" + SCRIPT)
    labels = [subprocess.run([sys.executable, "train.py", "9"], capture_output=True, text=True, check=True).stdout]
    monkeypatch.setattr(sys, "argv", ["moved.py", "9"])
    runpy.run_path("moved.py", run_name="__main__")
    labels.append(capsys.readouterr().out)
    assert labels[0] == labels[1] and len(set(labels[0].splitlines())) == 4
    assert re.match(r"lambda Pendulum-v1 [\da-f]{12}\nMine [\da-f]{12}\n", labels[0])


def factories():
    large = np.zeros(5000)
    large[2500] = 1  # which its repr would not show
    values = [1, 1.0, True, "1", b"1", 2, [1], (1,), {1}, {"a": 1}, {"a": 2}, Path("a"), Path("b"), range(3), range(4)]
    values += [np.zeros(5000), large, np.zeros((2, 2500)), torch.zeros(2), torch.ones(2), torch.nn.ReLU, torch.nn.Tanh]
    values += [Namespace(a=1), Namespace(a=2), Namespace(a=1, lock=threading.Lock()), np.sin, np.cos, np.float32(3)]
    return [
        *map(closing_over, values),
        *(partial(make, value) for value in values),
        *(partial(make, level=value) for value in values),
        *(lambda level=value: make(level) for value in values),
        lambda: gym.make("CartPole-v1"),
        lambda: gym.make("Acrobot-v1"),
        lambda: gym.make("CartPole-v1", max_episode_steps=5),
        lambda: gym.wrappers.ClipAction(make()),
        lambda: gym.wrappers.FlattenObservation(make()),
    ]


def test_different_environments_differ_and_equal_ones_do_not():
    labels = list(map(describe_factory, factories()))
    assert len(set(labels)) == len(labels) and labels == list(map(describe_factory, factories()))


def test_seeds_and_options_that_are_not_read_change_nothing():
    def labels(seed):
        args, config = Namespace(level=3, seed=seed, out=f"runs/{seed}"), {"level": 3, "out": seed}
        whole = Namespace(level=3, seed=seed)
        made = [lambda: make(seed), lambda: make(args.level, args.seed), lambda: make(config["level"])]
        return list(map(describe_factory, [*made, partial(make, seed=seed), closing_over(whole)]))

    assert labels(1) == labels(2)


def test_a_variable_of_the_process_that_is_read_counts(monkeypatch):
    labels = []
    for name, value in (("LEVEL", "1"), ("OTHER", "1"), ("LEVEL", "2")):
        monkeypatch.setenv(name, value)
        labels.append(describe_factory(lambda: make(os.environ.get("LEVEL"))))
    assert labels[0] == labels[1] != labels[2]


@pytest.mark.parametrize("factory", [partial(make, api_key="walnut"), closing_over("walnut"), lambda: make("walnut")])
def test_a_label_holds_no_value(factory):
    assert re.fullmatch(r"(make|lambda) CartPole-v1 [\da-f]{12}", describe_factory(factory))


def test_a_loop_ends_and_what_is_too_deep_to_compare_is_like_nothing_else():
    loop, deep = [], []
    loop.append(loop)
    for _ in range(5000):
        deep = [deep]
    assert describe_factory(closing_over(loop)) == describe_factory(closing_over(loop))
    assert describe_factory(closing_over(deep)) != describe_factory(closing_over(deep))
