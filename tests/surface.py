"""The public surface, one fact to a line. Run this to write surface.txt after adding to it."""

import dataclasses
import inspect
from pathlib import Path

import typer
from pydantic import BaseModel

import hotlap
from hotlap import cli
from hotlap.config.recipes import load_recipe, recipe_names
from hotlap.config.run_config import Imitation, RunConfig

RELEASED = Path(__file__).with_name("surface.txt")


def arguments(name, function):
    yield name
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = f"at {position}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        optional = each.default is not each.empty or each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        yield f"{name}({each.name}) {place}, {'optional' if optional else 'required'}"


def keys(prefix, config):
    for name, field in config.model_fields.items():
        yield f"{prefix}{name}" + " required" * field.is_required()
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys(f"{prefix}{name}.", field.annotation)


def members(name, kind):
    yield f"{name} is a {kind.__base__.__name__}" if issubclass(kind, Exception) else name
    if issubclass(kind, BaseModel):
        yield from keys(f"{name}.", kind)
    elif dataclasses.is_dataclass(kind):
        yield from arguments(name, kind)
    for method in DOCUMENTED_METHODS.get(kind.__name__, ()):
        yield from arguments(f"{name}.{method}", getattr(kind, method))


DOCUMENTED_METHODS = {
    "Agent": ("act", "value", "state_dict", "seed"),
    "Algorithm": ("__init__", "observe", "update", "explore", "state_dict", "load_state_dict"),
    "DQN": ("critic_targets", "critic_loss"),
    "LiveRun": ("log", "save", "call_envs"),
    "OffPolicy": ("learn", "normal"),
    "OnPolicy": ("estimate", "extra_columns", "minibatches"),
    "Policy": (
        *("forward", "forward_with_value", "value", "action", "sample", "q_values", "critic_features"),
        *("actor_parameters", "critic_parameters", "set_exploration"),
    ),
    "Replay": ("__init__", "add", "sample"),
    "SAC": ("critic_targets", "critic_error", "critic_loss", "actor_loss"),
    "TargetNetwork": ("__init__", "follow"),
    "Adam": ("__init__",),
    "Update": ("__init__", "__call__"),
    "ContinuousAction": ("between",),
    "Env": ("reset", "step", "compile_steps", "state_dict", "load_state_dict", "render", "show", "close", "call_envs"),
    "PPO": ("loss", "observe", "update", "state_dict", "load_state_dict"),
    "Step": ("first",),
}


def facts():
    for name in hotlap.__all__:
        value = getattr(hotlap, name)
        yield from (members if isinstance(value, type) else arguments)(f"hotlap.{name}", value)
    for name in hotlap.locomotion.__all__:
        value, name = getattr(hotlap.locomotion, name), f"hotlap.locomotion.{name}"
        yield from members(name, value) if isinstance(value, type) else [name]
    for state in (hotlap.locomotion.State, hotlap.locomotion.WalkState):
        yield from (f"hotlap.locomotion.{state.__name__}.{name}" for name in vars(state) if not name.startswith("_"))
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield f"$ hotlap {name}"
        for position, each in enumerate(command.params):
            word = " ".join(each.opts) if each.param_type_name == "option" else f"argument {position}"
            yield f"$ hotlap {name} {word}" + " required" * each.required
    yield from keys("setting ", RunConfig)
    yield from keys("setting imitate.", Imitation)
    for name in recipe_names():
        yield f"recipe {name}"
    for name in ("go1-walk", "drive", "drive-city", "mahjong"):
        yield from keys(f"recipe {name} env.", load_recipe(name).env_config)


def surface():
    return sorted(set(facts()))


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in surface()))
