"""`atari:GAME`: the recipe that every Atari game shares."""

import re
from functools import partial

from hotlap.config.recipes import Recipe
from hotlap.envs.adapters.atari import Atari, AtariConfig, game_names
from hotlap.errors import ConfigError, suggest

# These are the settings of Schulman et al. (2017), as the RL Baselines3 Zoo has them.
PPO = {
    "name": "ppo",
    "horizon": 128,
    "epochs": 4,
    "minibatches": 4,
    "lr": 2.5e-4,
    "clip": {"start": 0.1, "end": 1e-3},
    "entropy_coef": 0.01,
    "max_grad_norm": 0.5,
    "normalize_advantage": True,
    "normalize_reward": False,
}
# These are the zoo's sizes and rates, with the warm-up and exploration of Hessel et al. (2018).
DQN = {
    "lr": 1e-4,
    "schedule": "constant",
    "batch_size": 32,
    "updates_per_step": 2,
    "target_every": 250,
    "buffer_size": 100_000,
    "warmup_steps": 20_000,
    "epsilon_end": 0.01,
    "epsilon_steps": 250_000,
}
# These are the settings of Gallici et al. (2025), on PPO's rollouts, as CleanRL has them.
PQN = {
    "horizon": 128,
    "epochs": 4,
    "minibatches": 4,
    "lr": 2.5e-4,
    "q_lambda": 0.65,
    "epsilon_end": 0.01,
    "epsilon_share": 0.1,
    "normalize_reward": False,
}
# The heads read the CNN's 512 features directly, and pixels are only divided by 255.
MODEL = {"hidden": (), "normalize_obs": False}
STUCK_FRAMES = 18_000  # These five minutes are the limit of Toromanoff et al. (2019).


def atari_recipe(game: str) -> tuple[str, Recipe]:
    """Return the target's name as ale-py spells it, and its recipe. Letter case and underscores don't matter."""
    cartridges = game_names()
    names = {name.lower(): name for name in cartridges}
    if (name := names.get(game.replace("_", "").lower())) is None:
        bare = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", game)  # It may be one of Gymnasium's ids.
        hint = suggest(bare, cartridges)
        hint = hint if hint.startswith("Did you mean") else f"The games are {', '.join(sorted(cartridges))}."
        raise ConfigError(f"Unknown Atari game '{game}'. {hint}")
    return f"atari:{name}", Recipe(
        description=name,
        make_env=partial(Atari, cartridges[name]),
        env_config=AtariConfig,
        settings={"steps": 10_000_000, "num_envs": 8, "algo": PPO, "model": MODEL},
        evaluation={"stuck_frames": STUCK_FRAMES},
        alternatives={"dqn": {"algo": DQN}, "pqn": {"algo": PQN, "model": {"cnn": {"layer_norm": True}}}},
    )
