"""The settings that every entrant of races.py trains with, and how its policy is scored.

Each peer imports this in a virtual environment of its own, so it needs only Gymnasium.
"""

import gc
import json
import time

HIDDEN = (64, 64)  # with ReLU, in every actor and critic
EPISODES, FIRST_EPISODE_SEED = 100, 1_000_000


class SAC:
    steps, warmup_steps, batch_size = 10_000, 200, 128
    updates = steps - warmup_steps
    # A library whose loop is in Python is faster if it takes this many steps, and then makes their updates.
    burst = 50
    lr, gamma, tau, initial_alpha = 3e-3, 0.98, 0.02, 1.0


class PPO:
    steps, envs, horizon, epochs, minibatches = 307_200, 64, 64, 8, 8
    iterations, batch_size = steps // (envs * horizon), envs * horizon // minibatches
    updates = iterations * epochs * minibatches
    # The learning rate falls to zero in a line, except in RLtools, which has no such schedule.
    lr, gamma, gae_lambda, clip, entropy_coef = 1e-3, 0.95, 0.95, 0.2, 0.01
    initial_std = 0.5  # with actions scaled to ±1, which makes it a torque of 1


RACES = {"sac": SAC, "ppo": PPO}


def mean_return(act) -> float:
    """Score `act`, which maps observations [n, 3] to torques [n, 1], on fixed episodes of Gymnasium's Pendulum."""
    import gymnasium

    envs = gymnasium.make_vec("Pendulum-v1", EPISODES, vectorization_mode="sync")
    obs, total, truncated = envs.reset(seed=FIRST_EPISODE_SEED)[0], 0.0, [False]
    while not all(truncated):
        obs, rewards, _, truncated, _ = envs.step(act(obs))
        total += float(rewards.mean())
    return total


def finish(act, steps: int, updates: int) -> None:
    """End a peer's process by printing its work, its score, and the seconds that scoring took, which don't count."""
    started = time.perf_counter()
    score = mean_return(act)
    print(json.dumps({"steps": steps, "updates": updates, "score": score, "paused": time.perf_counter() - started}))
    gc.freeze()  # This shortens Python's exit, and hotlap's command does it too.
