"""Reads from a function's bytecode which names it uses, for questions that Lightning's API cannot answer."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from gencallbacks._isolation.users_code import is_users_file

FRAMEWORKS = {"torch", "torchmetrics", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}


def methods(kind: type) -> dict[str, FunctionType]:
    """The functions that a class itself defines, properties and static methods included."""
    members = {name: getattr(each, "__func__", getattr(each, "fget", each)) for name, each in vars(kind).items()}
    return {name: member for name, member in members.items() if isinstance(member, FunctionType)}


def users_methods(kind: type) -> tuple[FunctionType, ...]:
    """The methods of a class and its bases that are written in files of the user's own, not in installed ones."""
    return tuple(method for method in _all_methods(kind) if is_users_file(method.__code__.co_filename))


def custom_methods(kind: type) -> list[FunctionType]:
    """The methods of a class and its bases, less those of the frameworks, this package and the standard library.

    Unlike `users_methods`, it gives the same for a class in a checkout and for that class installed with pip.
    """
    return [method for method in _all_methods(kind) if _is_custom(method)]


@lru_cache(maxsize=1024)
def _all_methods(kind: type) -> list[FunctionType]:
    return [method for base in kind.__mro__ for method in methods(base).values()]


def _is_custom(function: FunctionType) -> bool:
    # A decorator's wrapper borrows the `__module__` of what it wraps, but its globals tell where its code is from.
    package = function.__globals__.get("__name__", "").split(".")[0]
    standard = package in sys.stdlib_module_names and not is_users_file(function.__code__.co_filename)
    return not (standard or package in FRAMEWORKS or package == "gencallbacks")


def codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def words(function: FunctionType) -> list[str]:
    """The names of the globals and attributes that a function uses, and its string constants."""
    named = (word for code in codes(function.__code__) for word in (*code.co_names, *code.co_consts))
    return list(dict.fromkeys(word for word in named if isinstance(word, str)))


def instructions(function: FunctionType, *names: str) -> list[Any]:
    """The arguments of the function's instructions with these names: for "STORE_ATTR", the attributes it sets."""
    steps = (step for code in codes(function.__code__) for step in dis.get_instructions(code))
    return [step.argval for step in steps if step.opname in names]


def filled_cells(function: FunctionType) -> dict[int, Any]:
    """What a function closes over, by the position of the cell."""
    contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):
            contents[index] = cell.cell_contents
    return contents


def outer_values(function: FunctionType) -> dict[str, Any]:
    """The globals that a function reads and the values that it closes over, by name."""
    scope, free = function.__globals__, function.__code__.co_freevars
    named = {name: scope[name] for name in instructions(function, "LOAD_GLOBAL") if name in scope}
    return named | {free[index]: value for index, value in filled_cells(function).items()}
