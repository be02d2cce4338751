"""What a user's code names, read from its bytecode."""

import dis
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_users_file(path: str | None) -> bool:
    """Whether a source file is the user's own, as opposed to an installed library's."""
    return path is not None and not any(
        part in path for part in ("site-packages", "dist-packages", _STANDARD_LIBRARY, "<frozen")
    )


def methods(kind: type) -> dict[str, FunctionType]:
    """The functions that a class itself defines, properties and static methods included."""
    members = {
        name: getattr(member, "__func__", getattr(member, "fget", member)) for name, member in vars(kind).items()
    }
    return {name: member for name, member in members.items() if isinstance(member, FunctionType)}


def users_methods(kind: type) -> tuple[FunctionType, ...]:
    return _users_methods(kind)


@lru_cache(maxsize=1024)
def _users_methods(kind: Any) -> tuple[FunctionType, ...]:
    found = (method for base in kind.__mro__ for method in methods(base).values())
    return tuple(method for method in found if is_users_file(method.__code__.co_filename))


def codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def words(function: FunctionType) -> list[str]:
    """The globals, attributes and string keys that a function names."""
    named = (word for code in codes(function.__code__) for word in (*code.co_names, *code.co_consts))
    return list(dict.fromkeys(word for word in named if isinstance(word, str)))


def instructions(function: FunctionType, *names: str) -> list[Any]:
    """The arguments of the function's instructions of these kinds."""
    steps = (step for code in codes(function.__code__) for step in dis.get_instructions(code))
    return [step.argval for step in steps if step.opname in names]


def filled_cells(function: FunctionType) -> dict[int, Any]:
    """What a function closes over, by the position of the cell."""
    contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            contents[index] = cell.cell_contents
        except ValueError:
            continue
    return contents


def outer_values(function: FunctionType) -> dict[str, Any]:
    """The globals that a function reads, and what it closes over."""
    named = {
        name: function.__globals__[name]
        for name in instructions(function, "LOAD_GLOBAL")
        if name in function.__globals__
    }
    return {**named, **{function.__code__.co_freevars[index]: value for index, value in filled_cells(function).items()}}
