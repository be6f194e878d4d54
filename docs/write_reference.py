"""Writes reference.md from the config classes: their fields, limits, defaults and attribute docstrings."""

import ast
import inspect
import itertools
import json
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

import hotlap
from hotlap.algos.registry import CONFIGS
from hotlap.config.recipes import load_recipe
from hotlap.config.run_config import Imitation, RunConfig
from hotlap.experiments.seeds import SeedsSettings
from hotlap.experiments.sweeping import SweepSettings
from hotlap.tasks.driving.city_config import CityConfig
from hotlap.tasks.locomotion.config import LeggedConfig

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Reference of settings

This page lists every key of `hotlap train` except `out`, which names the run folder, and a file's list of
[`stages`](imitation.md#a-list-of-stages). [Settings](settings.md) says how to give them, and [concepts](concepts.md)
defines words such as slot and rollout. A recipe has defaults of its own, which its run's `config.yaml` shows.
`make docs` writes this page from the config classes.
"""
SCHEDULES = """\
[schedules](ppo.md#schedules). Where a key above takes a schedule, give these in place of a number, as in
`algo.entropy_coef.start=0.01 algo.entropy_coef.end=0`"""
LIMITS = {
    "≥": ("minimum", "ge"),
    ">": ("exclusiveMinimum", "gt"),
    "≤": ("maximum", "le"),
    "<": ("exclusiveMaximum", "lt"),
}
WORDS = {"integer": "integer", "number": "number", "string": "text", "boolean": "true or false"}


def meanings(config):
    """Return the docstring below each field, which a subclass inherits unless it writes its own."""
    found = {}
    for kind in reversed(config.__mro__[: config.__mro__.index(BaseModel)]):
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(after.value.value.split())
    return found


def allowed(schema):
    """Say in a few words what a JSON schema allows."""
    if schema.get("$ref", "").endswith("/Schedule"):
        return "a [schedule](#schedules)"
    if schema.get("$ref", "").endswith("/Reflection"):
        return "a [reflection](symmetry.md)"
    if "patternProperties" in schema:
        return "groups of settings, by name"
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return ", ".join(f"`{choice}`" for choice in choices)
    if "anyOf" in schema:
        return "; ".join(filter(None, map(allowed, schema["anyOf"])))
    if "prefixItems" in schema:
        return f"{len(schema['prefixItems'])} of ({allowed(schema['prefixItems'][0])})"
    if "items" in schema:
        size = f"up to {schema['maxItems']}" if "maxItems" in schema else "list"
        return f"{size} of ({allowed(schema['items'])})"
    if isinstance(values := schema.get("additionalProperties"), dict) and allowed(values):
        return f"by name, ({allowed(values)})"
    limits = {sign: schema[key] for sign, keys in LIMITS.items() for key in keys if key in schema}
    for loose, strict in ("≥>", "≤<"):
        if limits.get(loose) == limits.get(strict):
            limits.pop(loose, None)
    bounds = " and ".join(f"{sign} {shown(limit)}" for sign, limit in limits.items())
    return f"{WORDS.get(schema.get('type'), '')} {bounds}".strip()


def shown(value):
    if isinstance(value, BaseModel):
        return f"`{value.name}`"
    if value is None or value in ((), {}):
        return "none"
    if value == 2**63:
        return "2⁶³"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{int(value):,}" if value == int(value) else f"{value:g}"
    return f"`{value}`" if isinstance(value, str) else json.dumps(value).replace('"', "")


def rows(prefix, settings, only):
    """Yield a row for each key that `only` accepts. Each of `settings` gives a column of defaults."""
    config = type(settings[0])
    meaning = meanings(config)
    for name, field in config.model_fields.items():
        if name == "name" or not only(name):
            continue
        values = [getattr(each, name) for each in settings]
        if name not in meaning:  # a group of settings; any other field needs a docstring
            yield from rows(f"{prefix}{name}.", values, lambda _: True)
        else:
            takes = allowed(TypeAdapter(field.rebuild_annotation()).json_schema())
            defaults = ["required" if field.is_required() else shown(value) for value in values]
            yield [f"`{prefix}{name}`", *defaults, takes, meaning[name]]


def section(title, page, prefix, columns, only=lambda name: True):
    header = ["Key", *columns, "Takes", "Meaning"]
    lines = [header, ["---"] * len(header), *rows(prefix, list(columns.values()), only)]
    return f"\n## {title}\n\nSee {page}.\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def task(*names):
    recipes = {f"`{name}`": load_recipe(name) for name in names}
    return {name: recipe.env_config(**recipe.settings.get("env", {})) for name, recipe in recipes.items()}


def algorithms(*names):
    return {f"`{name}`": CONFIGS[name]() for name in names}


def reference():
    run, shared = {"Default": RunConfig()}, hotlap.OffPolicyConfig.model_fields
    changes = [
        f"| `{name}` | {config.default_num_envs} | {shown(defaults.steps)} | {shown(defaults.model.hidden)} | "
        f"{shown(defaults.model.activation)} | {shown(defaults.model.layer_norm)} |\n"
        for name, config in CONFIGS.items()
        for defaults in [RunConfig(**config.run_defaults)]
    ]
    return "".join(
        [
            INTRODUCTION,
            section("The run", "[compilation](compilation.md) for each `auto`", "", run, lambda name: name != "model"),
            "\nEach algorithm changes some defaults:\n\n",
            "| `algo` | `num_envs` | `steps` | `model.hidden` | `model.activation` | `model.layer_norm` |\n",
            "|---|---|---|---|---|---|\n",
            *changes,
            section("Several seeds", "[seeds](experiments.md#seeds)", "", {"Default": SeedsSettings()}),
            section("A sweep", "[sweeps](experiments.md#sweeps)", "", {"Default": SweepSettings()}),
            section("The model", "[networks](networks.md)", "model.", {"Default": RunConfig().model}),
            section("PPO", "[PPO](ppo.md)", "algo.", algorithms("ppo")),
            section("PQN", "[PQN](ppo.md#pqn)", "algo.", algorithms("pqn")),
            section(
                "Imitation", "[imitation](imitation.md). The other keys are PPO's, but for `anchor`", "algo.",
                algorithms("bc"), lambda name: name in ("teacher", "epochs", "minibatches"),
            ),
            section(
                "A first stage", "[imitation](imitation.md#both-in-one-command)", "imitate.", {"Default": Imitation()}
            ),
            section(
                "Learning from replay", "[SAC, TD3 and DQN](off-policy.md)", "algo.",
                algorithms("sac", "fastsac", "td3", "dqn", "iql"), lambda name: name in shared,
            ),
            section(
                "SAC and FastSAC", "[SAC](off-policy.md#sac-and-fastsac)", "algo.", algorithms("sac", "fastsac"),
                lambda name: name not in shared,
            ),
            section("TD3", "[TD3](off-policy.md#td3)", "algo.", algorithms("td3"), lambda name: name not in shared),
            section(
                "DQN", "[DQN](off-policy.md#dqn)", "algo.", algorithms("dqn"), lambda name: name not in shared
            ),
            section("IQL", "[logs](logs.md)", "algo.", algorithms("iql"), lambda name: name not in shared),
            section("Schedules", SCHEDULES, "algo.KEY.", {"Default": hotlap.Schedule(start=1, end=1)}),
            section("Walking", "[walking robots](locomotion.md)", "env.", task("go1-walk", "g1-walk", "go1-rough")),
            section(
                "Motion tracking", "[motion tracking](tracking.md). The other keys are those of walking", "env.",
                task("g1-track"), lambda name: name not in LeggedConfig.model_fields or name == "rewards",
            ),
            section("Driving", "[driving](driving.md)", "env.", task("drive", "drive-gpu")),
            section(
                "Driving in a city", "[driving in a city](city.md). The other keys are those of driving", "env.",
                task("drive-city"), lambda name: name in inspect.get_annotations(CityConfig),
            ),
            section("Mahjong", "[mahjong](mahjong.md)", "env.", task("mahjong")),
        ]
    )  # fmt: skip


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
