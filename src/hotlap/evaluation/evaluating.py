"""`evaluate` and `compare`."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.deploy.agent import Agent
from hotlap.deploy.run_folders import runs_inside
from hotlap.errors import ConfigError
from hotlap.evaluation.duplicate import score_duplicates
from hotlap.evaluation.entrants import is_folder, open_entrant, require_folder_for
from hotlap.evaluation.results import over_seeds, paired
from hotlap.evaluation.rows import episode_rows, paired_rows, prepare_table
from hotlap.evaluation.scenarios import DEFAULT_EPISODES, Scenario, list_scenarios, read_options, read_seeds
from hotlap.evaluation.scoring import score_entrant
from hotlap.evaluation.settings import EvalSettings, read_settings
from hotlap.store.folder import PathLike
from hotlap.store.spreadsheets import write_csv

AnyPolicy = Agent | PathLike | Callable[..., Any]


def evaluate(
    agent: AnyPolicy,
    make_env: str | Callable[..., object] | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    seeds: Iterable[int] | None = None,
    options: Iterable[Mapping[Any, Any] | None] | PathLike | None = None,
    env: Any = None,
    modules: Any = None,
    opponent: PathLike | None = None,
    checkpoint: str | int = "last",
    rows: bool = False,
    csv: PathLike | None = None,
    duplicate: bool = False,
) -> dict[str, Any]:
    """Play whole episodes with the deterministic policy, and return their mean results.

    Args:
        agent: An agent, a run folder, a folder of seeds, a sweep, an exported file, or a baseline: a function from one
            observation to its action.
        make_env: The environment, as any target but a YAML file. By default it is the run's own.
        episodes: How many episodes to play. By default there is one for each of `seeds` or `options`, or else 100.
        seed: The seed from which all episodes follow, if there is no list of `seeds`.
        seeds: One seed for each episode. Episode i begins with `env.reset(seed=seeds[i], options=options[i])`.
        options: One dict of reset options for each episode, or a JSON or YAML file that holds such a list.
        env: Settings that override the run's `env.*`.
        modules: A run folder's own encoder, as in `load`.
        opponent: In a turn-based game, a bot, a run folder or `self`. By default it is the game's first bot.
        checkpoint: Which checkpoint of a run folder to use: `last`, `best` or its step.
        rows: Whether to add `rows` to the results, a list with a dict for each episode.
        csv: A file to write those rows to.
        duplicate: In a turn-based game, whether to play each deal from every seat, and give each result its interval.

    Returns:
        `episodes`, `return_mean`, its standard error `return_sem`, `length_mean`, and the task's own metrics. For a
        folder of seeds these are over its runs, with the interval from `return_low` to `return_high`, and `seeds` has
        each run's own.
    """
    values = _values(episodes=episodes, seed=seed or None, seeds=seeds, options=options, env=env, opponent=opponent)
    return evaluate_policies([agent], make_env, values, checkpoint, modules, rows, csv, duplicate)


def compare(
    a: AnyPolicy,
    b: AnyPolicy,
    make_env: str | Callable[..., object] | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    seeds: Iterable[int] | None = None,
    options: Iterable[Mapping[Any, Any] | None] | PathLike | None = None,
    env: Any = None,
    modules: Any = None,
    opponent: PathLike | None = None,
    checkpoint: str | int = "last",
    rows: bool = False,
    csv: PathLike | None = None,
) -> dict[str, Any]:
    """Play two policies on the same episodes, each of which has its own seed, and return how their returns differ.

    `a` and `b` are each an agent, a run folder, an exported file or a baseline function. Both play in one environment,
    which by default is that of the first of them that has a run. The other arguments are those of `evaluate`.

    Returns:
        `episodes`; `difference_mean`, which is a's mean return less b's; its standard error `difference_sem`; its
        paired 95% interval from `difference_low` to `difference_high`; a's `wins`, `ties` and `losses`; and under `a`
        and `b`, the results of each.
    """
    values = _values(episodes=episodes, seed=seed or None, seeds=seeds, options=options, env=env, opponent=opponent)
    return evaluate_policies([a, b], make_env, values, checkpoint, modules, rows, csv)


def evaluate_policies(
    policies: list[Any],
    make_env: object,
    values: Mapping[str, Any],
    checkpoint: str | int,
    modules: Any = None,
    rows: bool = False,
    csv: PathLike | None = None,
    duplicate: bool = False,
) -> dict[str, Any]:
    """Evaluate one policy or compare two, with the settings in a dict, as the command line has them."""
    settings, scenarios, modules = _plan(values, make_env, modules, is_paired=len(policies) == 2)
    if duplicate and len(policies) == 2:
        raise ConfigError("--duplicate seats its opponents at the same table. Give the other run as opponent=RUN.")
    if duplicate and scenarios is not None:
        raise ConfigError("--duplicate draws its own deals, so it takes no seeds or options. Give seed=N.")
    require_folder_for(checkpoint, policies)
    runs = runs_inside(policies[0]) if len(policies) == 1 and is_folder(policies[0]) else None
    given = list(runs.values()) if runs else policies
    entrants = [open_entrant(each, make_env, settings, checkpoint, modules) for each in given]
    if len(policies) == 2:
        entrants = [each._replace(folder=entrants[0].folder or entrants[1].folder) for each in entrants]
    if csv is not None:
        inputs = [each for each in (*policies, values.get("options")) if isinstance(each, str | os.PathLike)]
        prepare_table(csv := Path(csv).expanduser(), inputs)

    score = score_duplicates if duplicate else partial(score_entrant, scenarios=scenarios)
    tallies = [score(each, make_env, settings) for each in entrants]

    tables = episode_rows(tallies, scenarios) if rows or csv is not None else [[] for _ in tallies]
    results: dict[str, Any]
    if runs:
        results = over_seeds(dict(zip(runs, tallies, strict=True)))
        table = [{"run_seed": seed} | row for seed, own in zip(runs, tables, strict=True) for row in own]
    elif len(policies) == 2:
        results, table = paired(*tallies), paired_rows(*tables)
    else:
        results, table = tallies[0].results(), tables[0]
    if csv is not None:
        write_csv(Path(csv), table)
    return results | ({"rows": table} if rows else {})


def _values(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _plan(
    values: Mapping[str, Any], make_env: object, modules: Any, is_paired: bool
) -> tuple[EvalSettings, list[Scenario] | None, dict[str, Any]]:
    """Return the settings, the episodes if each is to have a seed of its own, and the user's code by role."""
    values = dict(values)
    seeds = read_seeds(values.pop("seeds")) if "seeds" in values else None
    options = read_options(values.pop("options")) if "options" in values else None
    if seeds and "seed" in values:
        raise ConfigError("seed has no effect, as seeds gives each episode its own. Give one of them.")
    listed = seeds or options
    values.setdefault("episodes", len(listed) if listed else DEFAULT_EPISODES)
    settings, modules = read_settings(values, make_env, modules)
    scenarios = list_scenarios(seeds, options, settings.episodes, settings.seed) if listed or is_paired else None
    return settings, scenarios, modules
