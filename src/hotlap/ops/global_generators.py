"""The global random generators of Python, NumPy and PyTorch, from which many environments draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    """Give each generator a stream of its own, apart from any that an environment makes from the same seed."""
    for_python, for_numpy, for_torch = np.random.SeedSequence(seed).generate_state(3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.manual_seed(for_torch)


def generator_states() -> dict[str, Any]:
    """Return the states in a form that a checkpoint can hold."""
    version, words, spare_normal = random.getstate()
    states = {
        "python": (version, np.array(words, np.int64), spare_normal),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    return states | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def restore_generators(states: dict[str, Any]) -> None:
    version, words, spare_normal = states["python"]
    random.setstate((version, tuple(words.tolist()), spare_normal))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    """Seed them for a while. The caller's streams then go on as they were, or its next draws would always be alike."""
    states = generator_states()
    seed_generators(seed)
    try:
        yield
    finally:
        restore_generators(states)
