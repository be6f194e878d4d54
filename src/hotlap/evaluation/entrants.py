"""Opening what is to be scored: an agent, a run, an exported file or a baseline function."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.config.imports import import_named
from hotlap.config.modules import Modules
from hotlap.config.trust.reopening import Reopening
from hotlap.deploy.agent import Agent, load
from hotlap.deploy.exported import SUFFIXES, ExportedPolicy
from hotlap.deploy.run_folders import open_one_run
from hotlap.errors import ConfigError
from hotlap.evaluation.baselines import BaselinePlayer
from hotlap.evaluation.players import ExportPlayer, NetworkPlayer, Player
from hotlap.evaluation.settings import EvalSettings
from hotlap.nn.encoders.base import EncoderSource
from hotlap.store.folder import MARKER, PathLike


class Entrant(NamedTuple):
    """A player, with what is known of where it was trained."""

    player: Player
    folder: Path | None = None  # the run whose environment it plays in by default
    encoder: EncoderSource | None = None  # the run's own, which an opponent may need too

    @classmethod
    def of(cls, agent: Agent) -> "Entrant":
        return cls(NetworkPlayer(agent._policy), agent.folder, agent._encoder)


def is_folder(given: object) -> bool:
    """Tell whether this names a folder, which need not exist, as opposed to a file or a function."""
    if not isinstance(given, str | os.PathLike):
        return False
    path = Path(given).expanduser()
    names_code = isinstance(given, str) and ":" in given and not path.is_absolute()
    return path.is_dir() or not (path.exists() or path.suffix.lower() in SUFFIXES or names_code)


def open_entrant(given: Any, make_env: object, settings: EvalSettings, checkpoint: str | int, modules: Any) -> Entrant:
    """Open any kind of policy. `checkpoint` and `modules` are for a run folder."""
    if isinstance(given, Agent):
        return Entrant.of(given)
    if is_folder(given):
        return open_run(given, make_env, settings, checkpoint, modules)
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if path.is_file():
            return Entrant(ExportPlayer(ExportedPolicy(path)), path.parent if (path.parent / MARKER).exists() else None)
        if path.suffix.lower() in SUFFIXES or ":" not in str(given):
            raise ConfigError(f"There is no file at {path}.")
        given = import_named(str(given), "function")
    if not callable(given):
        raise ConfigError(
            f"A policy is an agent, a run folder, an exported file or a function, not this {type(given).__name__}."
        )
    if isinstance(getattr(given, "__self__", None), Agent):
        raise ConfigError("Pass the agent itself, and not one of its methods.")
    return Entrant(BaselinePlayer(given))


def open_run(
    run: Agent | PathLike, make_env: object, settings: EvalSettings, checkpoint: str | int, modules: Any
) -> Entrant:
    """Load a run's policy.

    The encoder that a run folder names is imported only once both it and the run's target are known to be trusted.
    """
    if isinstance(run, Agent):
        require_folder_for(checkpoint, [run])
        return Entrant.of(run)
    if make_env is None:
        reopening, given = Reopening(open_one_run(run), "eval"), Modules.given(modules)
        reopening.ask_target(settings.target, settings.env)
        reopening.ask_modules(given, ["encoder"])
        reopening.require_trust()
        modules = {"encoder": given.or_named_in(reopening.saved, "encoder").encoder}
    return Entrant.of(load(run, checkpoint=checkpoint, modules=modules))


def require_folder_for(checkpoint: str | int, policies: list[Any]) -> None:
    if checkpoint != "last" and not any(map(is_folder, policies)):
        raise ConfigError(f"checkpoint='{checkpoint}' needs a run folder, as any other policy has its weights already.")
