"""The commands that train."""

import sys

from hotlap.cli.arguments import Overrides, Run, Target, repeating_the_command
from hotlap.importing import quick_imports


def list_recipes() -> None:
    """List the recipes."""
    with quick_imports(for_good=True):
        from hotlap.config.recipes import load_recipe, recipe_names

    for name in recipe_names():
        print(f"{name:<18}{load_recipe(name).description}")


def train(target: Target, overrides: Overrides = None) -> None:
    """Train a policy, for example: hotlap train gym:CartPole-v1 steps=1e5 algo.lr=3e-4 out=runs/cartpole"""
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.training.display import Display
        from hotlap.training.running import start_run

    start_run(target, parse_overrides(overrides or ()), Display(sys.stdout))


def resume(run: Run, overrides: Overrides = None) -> None:
    """Continue a run from its last checkpoint. steps=N sets a new total."""
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.training.display import Display
        from hotlap.training.running import continue_run

    with repeating_the_command():
        continue_run(run, None, parse_overrides(overrides or ()), Display(sys.stdout))
