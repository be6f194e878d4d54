"""Who takes the other seats of a turn-based game."""

from dataclasses import dataclass
from pathlib import Path

from hotlap.config.inputs import Inputs
from hotlap.config.run_config import LEAGUE, LeagueConfig
from hotlap.envs.protocol import Env
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError, suggest
from hotlap.evaluation.frozen_network import FrozenNetwork
from hotlap.evaluation.league import League
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.policy import Policy


@dataclass(frozen=True)
class Opponent:
    """The `opponent` setting, with what it takes to load it."""

    name: str | None  # self, league, a bot or a run. None is the game's first bot.
    encoder: EncoderSource | None = None  # for a run that has its own
    evaluated: Policy | None = None  # what `self` means in an evaluation; in training, every seat learns
    league: LeagueConfig | None = None  # Only training has one.

    def seat(self, env: Env, inputs: Inputs | None = None) -> None:
        """Put the opponent in the game's other seats. `inputs` has the run's copy of one that is a run folder."""
        if not isinstance(env, Tables):
            if self.name not in (None, "self"):
                raise ConfigError(f"opponent={self.name} is for turn-based games, and this environment is not one.")
            return
        bots = env.tables[0].bots
        name = self.name or next(iter(bots), "self")
        if env.spec.recorded or (name == "self" and self.evaluated is None):
            return
        if name in bots:
            env.bot = bots[name]
        elif name == LEAGUE:
            if self.league is None:
                raise ConfigError("opponent=league is for training. Give a bot, a run folder or self.")
            env.network = env.league = League(self.league, env)
        elif name == "self" and self.evaluated is not None:
            env.network = FrozenNetwork(self.evaluated, env)
        elif (inputs := inputs or Inputs()).find("opponent", name) or Path(name).expanduser().is_dir():
            policy = inputs.checkpoint("opponent", name).policy(self.encoder)
            env.network = FrozenNetwork(policy.eval().requires_grad_(False), env)
        else:
            raise ConfigError(
                f"opponent={name} is neither a bot nor a run folder. {suggest(name, ['self', LEAGUE, *bots])}"
            )
