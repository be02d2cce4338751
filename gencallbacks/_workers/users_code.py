"""The user's own modules in a worker.

They are not imported there, which would lose what the script has set in them, and pick up files that were edited since.
Their classes, functions and globals are pickled by value, and put into empty modules of the same names.
"""

import sys
import sysconfig
from collections.abc import Mapping
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

_INSTALLED = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"), "<frozen")
# A module's name, the attributes that say where its file is, and the same of its package.
Location = tuple[str, Mapping[str, object], "Location | None"]

_made: set[str] = set()


@cache
def is_users_file(path: str | None) -> bool:
    """Whether a source file is the user's own, as opposed to an installed library's."""
    return path is not None and not any(part in path for part in _INSTALLED)


def users_modules() -> dict[str, ModuleType]:
    """The script, and the modules that were loaded from the user's own source files."""
    modules = {name: module for name, module in sys.modules.copy().items() if type(module) is ModuleType}
    return {
        name: module
        for name, module in modules.items()
        if _is_users_module(name, module.__dict__.get("__file__")) and name == module.__name__
    }


@cache
def _is_users_module(name: str, path: str | None) -> bool:
    is_source = is_users_file(path) and str(path).endswith(".py")
    return name == "__main__" or (is_source and name.partition(".")[0] != "gencallbacks")


def location(module: ModuleType) -> Location:
    """The arguments with which `empty_module` makes this module's counterpart."""
    parent = sys.modules.get(module.__name__.rpartition(".")[0])
    names: dict[str, object] = {
        name: vars(module)[name] for name in ("__file__", "__package__") if name in vars(module)
    }
    if "__path__" in vars(module):
        names["__path__"] = list(module.__path__)
    return module.__name__, names, None if parent is None else location(parent)


def empty_module(name: str, names: Mapping[str, object], parent: Location | None) -> ModuleType:
    """The worker's module of this name. Asking it for something that was not sent runs its file after all."""
    if name in _made or (name in sys.modules and name != "__main__"):
        return sys.modules[name]
    _made.add(name)
    module = ModuleType(name)
    spec = spec_from_file_location(name, str(names.get("__file__") or ""))
    if name != "__main__" and spec:
        module = module_from_spec(spec)
        vars(module)["__getattr__"] = partial(_from_the_file, module)
    vars(module).update(names)
    sys.modules[name] = module
    if parent is not None:
        vars(empty_module(*parent)).setdefault(name.rpartition(".")[2], module)
    return module


def globals_of(name: str, names: Mapping[str, object], parent: Location | None) -> dict[str, object]:
    return vars(empty_module(name, names, parent))


def _from_the_file(module: ModuleType, name: str) -> object:
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    del vars(module)["__getattr__"]
    sent = dict(vars(module))
    SourceFileLoader(module.__name__, sent["__file__"]).exec_module(module)
    vars(module).update(sent)
    return getattr(module, name)


def forget() -> None:
    """Unload the user's modules from a worker, which goes on to serve another study."""
    for name in {*_made, *users_modules()} - {"__main__"}:
        sys.modules.pop(name, None)
    _made.clear()
