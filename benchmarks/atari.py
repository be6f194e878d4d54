"""PPO on Pong, with the RL Baselines3 Zoo's Atari settings.

`speed` compares steps per second with Stable-Baselines3, which first tries its options and keeps each that helps.
`learn` trains for some minutes, and prints the true score against time.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time

import numpy as np
import torch
from common import describe_machine, in_fresh_process, print_header, print_row, spread

import hotlap
from hotlap.accel.hardware import keep_freed_memory
from hotlap.config.atari import PPO

ENVS = 8
ROWS = ENVS * PPO["horizon"]
# The first of these are within Stable-Baselines3's own settings, and the others take changes by hand.
OPTIONS = [{"vector": "subprocesses"}, {"threads": 1}]
PATCHES = [{"vector": "ale"}, {"channels_last": True}, {"malloc": True}]


def median_rate(times: list[float]) -> float:
    """From the clock at the end of each iteration. The first is warm-up."""
    return ROWS / statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def hotlap_rate(iterations: int, settings: dict) -> float:
    """The recipe runs as it is, and is stopped early, so that each `auto` means what it does in a whole run."""
    times = []

    def clock(metrics):
        times.append(time.perf_counter())
        assert metrics["updates"] == len(times) * PPO["epochs"] * PPO["minibatches"]
        return len(times) < iterations

    with tempfile.TemporaryDirectory() as out:
        hotlap.train("atari:Pong", device="cpu", out=out, quiet=True, callback=clock, **settings)
    return median_rate(times)


def one_pong():
    import ale_py  # noqa: F401  Importing it registers the games.
    import gymnasium

    return gymnasium.make("PongNoFrameskip-v4")


def peer_envs(vector: str):
    from ale_py.vector_env import AtariVectorEnv
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack

    if vector != "ale":
        kind = SubprocVecEnv if vector == "subprocesses" else DummyVecEnv
        return VecFrameStack(make_atari_env(one_pong, ENVS, seed=0, vec_env_cls=kind), 4)

    class Threaded(VecEnv):
        """The vector environment that hotlap uses, with the least around it that Stable-Baselines3 needs."""

        def __init__(self):
            self.games = AtariVectorEnv("pong", ENVS, autoreset_mode="SameStep")
            super().__init__(ENVS, self.games.single_observation_space, self.games.single_action_space)

        def reset(self):
            return self.games.reset(seed=0)[0]

        def step_async(self, actions):
            self.games.send(actions)

        def step_wait(self):
            obs, reward, terminated, truncated, _ = self.games.recv()
            return obs, reward.astype(np.float32), terminated | truncated, [{}] * ENVS

        def get_attr(self, name, indices=None):
            return [None] * ENVS

        def close(self):
            del self.games

        set_attr = env_method = env_is_wrapped = None

    return Threaded()


def peer_rate(iterations: int, vector="in turn", threads=None, channels_last=False, malloc=False) -> float:
    import stable_baselines3

    torch.set_num_threads(threads or torch.get_num_threads())
    torch.distributions.Distribution.set_default_validate_args(False)
    if malloc:
        keep_freed_memory()
    model = stable_baselines3.PPO(
        "CnnPolicy",
        peer_envs(vector),
        learning_rate=PPO["lr"],
        n_steps=PPO["horizon"],
        batch_size=ROWS // PPO["minibatches"],
        n_epochs=PPO["epochs"],
        clip_range=PPO["clip"]["start"],
        ent_coef=PPO["entropy_coef"],
        device="cpu",
        policy_kwargs={"optimizer_kwargs": {"fused": not channels_last}},  # Fused Adam refuses that layout.
        seed=0,
    )
    if channels_last:
        model.policy.to(memory_format=torch.channels_last)
    times = []
    for _ in range(iterations):
        model.learn(ROWS, reset_num_timesteps=False, log_interval=None)
        times.append(time.perf_counter())
    model.env.close()
    return median_rate(times)


def improved(best: dict, best_rate: float, changes: list[dict]) -> tuple[dict, float]:
    """Try each change on top of those that have helped so far."""
    for change in changes:
        rate = in_fresh_process(peer_rate, 3, **best | change)
        print(f"  Stable-Baselines3 with {best | change or 'fused Adam'}: {rate:.0f}", file=sys.stderr)
        best, best_rate = (best | change, rate) if rate > best_rate else (best, best_rate)
    return best, best_rate


def speed(rounds: int, precisions: list[str]) -> None:
    own, rate = improved({}, 0, [{}, *OPTIONS])
    patched, _ = improved(own, rate, PATCHES)
    print(f"Stable-Baselines3 has {own}, and patched it has {patched}.\n")
    rates = []
    for _ in range(rounds):
        ours = [in_fresh_process(hotlap_rate, 6, {"precision": each}) for each in precisions]
        rates.append(ours + [in_fresh_process(peer_rate, 4, **settings) for settings in (own, patched)])
        print(f"  Round: {[round(each) for each in rates[-1]]}", file=sys.stderr)
    *ours, peer, by_hand = np.array(rates).T
    print_header("Precision", "hotlap", "Peer", "Peer, patched", "Over peer", "Over patched peer")
    for precision, rate in zip(precisions, ours, strict=True):
        medians = (f"{np.median(each):,.0f}" for each in (rate, peer, by_hand))
        print_row(precision, *medians, spread(rate / peer), spread(rate / by_hand))


def learn(seed: int, minutes: float, precision: str, out: str | None) -> None:
    """The clock includes starting and compiling."""
    started, shown = time.perf_counter(), 0

    def watch(metrics):
        nonlocal shown
        if (elapsed := (time.perf_counter() - started) / 60) >= min(shown + 1, minutes):
            shown, score = int(elapsed), metrics.get("return_mean")
            print_row(f"{elapsed:.0f}", f"{metrics['step']:,}", "" if score is None else f"{score:.1f}")
        return elapsed < minutes

    print_header("Minutes", "Steps", "Mean score of the last 100 games")
    with tempfile.TemporaryDirectory() as scratch:
        hotlap.train("atari:Pong", seed=seed, precision=precision, out=out or scratch, quiet=True, callback=watch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    timing, learning = modes.add_parser("speed"), modes.add_parser("learn")
    timing.add_argument("--rounds", type=int, default=3)
    timing.add_argument("--precision", nargs="+", choices=("auto", "fp32", "bf16"), default=["auto"])
    learning.add_argument("--seed", type=int, default=0)
    learning.add_argument("--minutes", type=float, default=60)
    learning.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    learning.add_argument("--out", help="Keep the run in this folder.")
    arguments = parser.parse_args()
    describe_machine()
    if arguments.mode == "speed":
        speed(arguments.rounds, arguments.precision)
    else:
        learn(arguments.seed, arguments.minutes, arguments.precision, arguments.out)
