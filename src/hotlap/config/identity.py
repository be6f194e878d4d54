"""Telling apart environments whose factories have no importable name, such as lambdas, closures and partials."""

import dis
import functools
import hashlib
import io
import itertools
import os
import random
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch

MAX_OBJECTS = 200_000
SEED = "seed"  # a variable, argument or key of this name differs between the seeds of one experiment, and is left out
SCALARS = (type(None), bool, int, float, complex, str)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


def describe_factory(factory: object) -> str:
    """Return a label such as `lambda CartPole-v1 3f9a01bc52de`: a name, any Gymnasium id that it uses, and a digest.

    The digest covers the factory's code and the values that it refers to, and is the same in every process of one
    Python version. The label shows none of those values, as they may be secret. The factory is not called.
    """
    hasher = _Hasher()
    try:
        digest = hasher.digest(factory).hex()
    except Exception:  # it is too large to compare, or an object's own code failed, so it is like no other
        digest = uuid.uuid4().hex
    while isinstance(factory, functools.partial):
        factory = factory.func
    name = str(getattr(factory, "__name__", type(factory).__name__)).strip("<>")
    return " ".join([name[:40], *(hasher.gym_ids if len(hasher.gym_ids) == 1 else ()), digest[:12]])


class _Hasher:
    """Hashes objects by their content. Pickles would not do: they hold line numbers, and sets in any order."""

    def __init__(self) -> None:
        self.gym_ids: set[str] = set()
        self._seen: dict[int, tuple[object, bytes]] = {}  # each object is kept, so that no other takes its id

    def digest(self, value: Any) -> bytes:
        if type(value) in SCALARS:
            if isinstance(value, str) and value in gymnasium.registry:
                self.gym_ids.add(value)
            return _hash((hex(value) if type(value) is int else ascii(value)).encode())
        if id(value) not in self._seen:
            if len(self._seen) > MAX_OBJECTS:
                raise OverflowError
            self._seen[id(value)] = value, b"an object that contains itself"
            parts = (part if isinstance(part, bytes) else self.digest(part) for part in self._parts(value))
            self._seen[id(value)] = value, _hash(b"".join([type(value).__name__.encode(), *map(_hash, parts)]))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        """Yield what makes an object differ from others of its type."""
        if isinstance(value, bytes):
            yield value
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.digest, value))
        elif type(value) is dict:
            items = ((key, item) for key, item in value.items() if not (isinstance(key, str) and key == SEED))
            yield from sorted(self.digest(key) + self.digest(item) for key, item in items)
        elif isinstance(value, np.memmap):
            yield from (str(value.filename), value.offset, value.shape)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape, _hash(np.ascontiguousarray(value).reshape(-1).view(np.uint8)))
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            yield from (str(value.dtype), tuple(value.shape))
            yield value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type | FunctionType):
            yield from self._definition(value)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, io.IOBase) and hasattr(value, "name"):
            yield value.name
        elif not isinstance(value, GENERATORS) and value is not os.environ:
            yield from _state(value)

    def _definition(self, value: type | FunctionType) -> Iterator[Any]:
        """An installed library's class or function is known by its name, and the user's own by its code."""
        installed = _is_installed(value.__module__)
        if installed and "<" not in value.__qualname__:
            yield from (value.__module__, value.__qualname__)
        elif isinstance(value, type):
            # Python adds entries of its own with such names, some only once the class has been used.
            own = {name: each for name, each in vars(value).items() if not name.startswith(("__", "_abc_"))}
            yield value.__bases__
            yield own | {name: each for name, each in vars(value).items() if isinstance(each, FunctionType)}
        else:
            code = value.__code__
            defaults = zip(
                reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False
            )
            yield from (code, dict(defaults), value.__kwdefaults__)
            cells = {}
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                try:
                    cells[name] = cell.cell_contents
                except ValueError:  # the variable has no value yet
                    continue
            yield from _values_read(code, cells, {} if installed else value.__globals__)


def _is_installed(module: str | None) -> bool:
    if str(module).partition(".")[0] in (*sys.stdlib_module_names, "hotlap"):
        return True
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return module != "__main__" and not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _values_read(code: CodeType, cells: dict[str, Any], module_globals: dict[str, Any]) -> Iterator[Any]:
    """Yield the values from outside itself that a function reads. Of `args.env`, that is `env` and no other option."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, load in enumerate(instructions):
        scope = module_globals if load.opname in ("LOAD_GLOBAL", "LOAD_NAME") else cells
        if load.opname in VARIABLE_LOADS and load.argval in scope and load.argval.lower() != SEED:
            yield _part_read(scope[load.argval], instructions[position + 1 : position + 12])
    if {"environ", "getenv"} & set(code.co_names):
        names = [name for name in code.co_consts if isinstance(name, str) and name.isidentifier()]
        yield [os.environ.get(name) for name in names if name.lower() != SEED]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _values_read(inner, cells, module_globals)


def _part_read(value: Any, instructions: list[dis.Instruction]) -> Any:
    """Follow the attributes and constant subscripts that come after a variable, as far as they are plain look-ups."""
    pairs = itertools.pairwise(instructions)
    for step, following in pairs:
        key, parts = step.argval, dict[Any, Any]()
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not isinstance(value, type):
            parts = getattr(value, "__dict__", {})
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and (
            following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        ):
            parts = value if isinstance(value, dict) else dict(enumerate(value)) if value is sys.argv else {}
            next(pairs, None)
        if not isinstance(key, str | int) or key not in parts:
            break
        value = None if key == SEED else parts[key]
    return value


def _state(value: Any) -> Iterator[Any]:
    """Yield what pickling would save of an object. One that can't be pickled, such as a lock, has its attributes."""
    yield type(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a class may refuse with any error
        yield getattr(value, "__dict__", None)
        return
    if isinstance(reduced, str):  # a global's name, which for a cached function says nothing of its code
        yield from (reduced, getattr(value, "__wrapped__", None))
    else:
        yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)


def _hash(content: Any) -> bytes:
    return hashlib.sha256(content).digest()
