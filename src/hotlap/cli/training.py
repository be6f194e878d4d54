"""The commands that train."""

import sys

from hotlap.cli.arguments import Overrides, Run, Target, repeating_the_command, target_and_overrides
from hotlap.importing import quick_imports


def list_recipes() -> None:
    """List the recipes."""
    with quick_imports(for_good=True):
        from hotlap.config.recipes import load_recipe, recipe_names

    for name in recipe_names():
        print(f"{name:<18}{load_recipe(name).description}")


def train(target: Target = None, overrides: Overrides = None) -> None:
    """Train a policy, for example: hotlap train gym:CartPole-v1 steps=1e5 algo.lr=3e-4 out=runs/cartpole

    With seeds=1,2,3 it trains a run from each, jobs=N at once. To learn from recorded episodes with no simulator:
    hotlap train algo=iql data=logs.npz
    """
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.experiments.training import train_target
        from hotlap.training.display import Display

    target, overrides = target_and_overrides(target, overrides)
    train_target(target, parse_overrides(overrides), Display(sys.stdout))


def sweep(target: Target = None, overrides: Overrides = None) -> None:
    """Search for good settings, for example: hotlap sweep gym:Pendulum-v1 algo.lr=1e-4..1e-2 algo.epochs=2,4,8

    LOW..HIGH is a range, and commas separate choices. With neither, it searches the algorithm's usual space. It takes
    trials=N, jobs=N and out=DIR, and writes DIR/best.yaml. The same command continues a sweep that was interrupted.
    """
    with quick_imports(for_good=True):
        from hotlap.experiments.space import split_arguments
        from hotlap.experiments.sweeping import start_sweep
        from hotlap.training.display import Display

    target, overrides = target_and_overrides(target, overrides)
    start_sweep(target, *split_arguments(overrides, ["seeds", "out"]), Display(sys.stdout))


def resume(run: Run, overrides: Overrides = None) -> None:
    """Continue a run, several seeds or a sweep. steps=N sets a new total, and trials=N a sweep's."""
    with quick_imports(for_good=True):
        from hotlap.config.overrides import parse_overrides
        from hotlap.experiments.training import resume_folder
        from hotlap.training.display import Display

    with repeating_the_command():
        resume_folder(run, None, parse_overrides(overrides or ()), Display(sys.stdout))
