"""The pickler for workers. It sends the user's code by value, and leaves behind what cannot be pickled."""

import dis
import marshal
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import cloudpickle

from gencallbacks._errors import first_line
from gencallbacks._workers import users_code
from gencallbacks._workers.reductions import Missing, reduction, same, set_all

_PLAIN = (bool, int, float, str, NoneType)
_DEFINITIONS = (type, FunctionType, ModuleType)
# Code with one of these words may look up any definition by a text, and with one of the others unpickle any class.
_LOOKS_UP, _UNPICKLES = {"__dict__", "eval()", "globals", "script", "vars"}, {"load", "loads"}
Name = tuple[str, str]


def places_of(shared: Sequence[object]) -> dict[int, int]:
    return {id(thing): place for place, thing in enumerate(shared) if thing is not None}


class Definitions:
    """Ends a pickle with what the user's modules must hold. That can need more of them, so it may end in another."""


class Globals:
    """Stands for the globals of one of the user's modules."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def __reduce__(self) -> tuple[object, ...]:
        return users_code.globals_of, users_code.location(self.module)


class Pickler(cloudpickle.Pickler):
    """See `Parcel` for the arguments. `write` takes each large buffer.

    Attributes:
        modules: The user's own modules.
        globals: For each changeable global that was pickled, by its id, the object and one of its names.
        is_whole: Whether everything could be pickled.
    """

    def __init__(
        self, file: object, write: object, shared: list[object], adds: tuple[type, ...], instead: Mapping[int, object]
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, write)
        self._shared, self._places, self._adds, self._instead = shared, places_of(shared), adds, instead
        self.modules, self.is_whole = users_code.users_modules(), True
        self.globals: dict[int, tuple[object, Name]] = {}
        self.globals_ref.update({id(vars(module)): Globals(module) for module in self.modules.values()})
        self._names: dict[int, list[Name]] = defaultdict(list)
        for name, module in self.modules.items():
            for key, value in list(vars(module).items()):
                if not key.startswith("__") and not issubclass(type(value), (*_PLAIN, *_DEFINITIONS, tuple)):
                    self._names[id(value)].append((name, key))
        # The names that the user's code uses, the modules that it holds, and those in which it is written.
        self._words: set[str] = set()
        self._reached: set[str] = set()
        self._homes: set[str] = set()
        self._wanted: set[Name] = set()
        self._sent: set[Name] = set()

    def persistent_id(self, thing: object) -> object:
        if self._adds and issubclass(type(thing), self._adds) and id(thing) not in self._places:
            self._places[id(thing)] = len(self._shared)
            self._shared.append(thing)
        place = self._places.get(id(thing))
        # A global that several modules have imported must stay one object in all of them.
        if place is None and id(thing) in self._names:
            self._wanted.update(self._names[id(thing)])
            self.globals[id(thing)] = thing, self._names[id(thing)][0]
        return place

    def reducer_override(self, thing: Any) -> object:
        kind = type(thing)
        if id(thing) in self._instead:
            return same, (self._instead[id(thing)],)
        if issubclass(kind, type | FunctionType):
            return self._definition(thing)
        if issubclass(kind, ModuleType):
            return self._module(thing)
        if kind is Definitions:
            return self._definitions()
        if kind is CodeType:
            return self._code(thing)
        try:
            found = reduction.dispatch(kind)(thing)
            if found is None and kind not in self.dispatch_table:
                found = _own_reduction(thing)
        except MemoryError:
            raise
        except Exception as error:
            self.is_whole = False
            return Missing, (f"a {kind.__name__}, which cannot be pickled ({first_line(error)})",)
        return found if isinstance(found, tuple) else NotImplemented

    def _code(self, code: CodeType) -> object:
        self._words.update(_words_in(code))
        # cloudpickle would drop the file's name, which tracebacks, TorchScript and Triton need.
        return marshal.loads, (marshal.dumps(code),)

    def _definition(self, thing: Any) -> Any:
        """A class or function."""
        found = super().reducer_override(thing)
        if thing.__module__ in self.modules:
            self._homes.add(thing.__module__)
            name = thing.__module__, thing.__name__
            if vars(self.modules[name[0]]).get(name[1]) is thing:
                self._wanted.add(name)
        if found is NotImplemented or type(thing) is not FunctionType:
            return found
        home = thing.__globals__.get("__name__", "")
        library = sys.modules.get(home)
        if library is None or vars(library) is not thing.__globals__ or home in self.modules:
            return found
        # A library's closure, such as a forward hook, must see the state that the library has in the worker.
        make, (code, _, *arguments), (attributes, slots), *rest = found
        return make, (code, LibraryGlobals(library), *arguments), (attributes, {**slots, "__globals__": {}}), *rest

    def _module(self, module: ModuleType) -> object:
        name = module.__name__
        if self.modules.get(name) is not module:
            return (resolve_name, (name,)) if type(module) is not ModuleType else NotImplemented
        self._reached.add(name)
        return users_code.empty_module, users_code.location(module)

    def _definitions(self) -> tuple[object, ...]:
        """Of a module that the code holds or imports, send what the code names, and all plain values."""
        held = self._reached | {name for name in self.modules if name.rpartition(".")[2] in self._words}
        self._want(held, lambda key, value: key in self._words or type(value) in _PLAIN)
        if self._words & _LOOKS_UP:
            self._want(held | self._homes, lambda _, value: _is_definition(value))
        if self._words & _UNPICKLES:
            self._want({"__main__"} & self.modules.keys(), lambda _, value: issubclass(type(value), type))
        new = sorted(self._wanted - self._sent)
        self._sent.update(new)
        definitions = [(Globals(self.modules[name]), key, vars(self.modules[name])[key]) for name, key in new]
        return _define, (definitions, Definitions() if new else None)

    def _want(self, modules: set[str], is_wanted: Callable[[str, object], bool]) -> None:
        for name in modules:
            keys = [key for key, value in list(vars(self.modules[name]).items()) if is_wanted(key, value)]
            self._wanted.update((name, key) for key in keys if key.isidentifier() and not key.startswith("__"))


class LibraryGlobals(Globals):
    def __reduce__(self) -> tuple[object, ...]:
        return vars, (self.module,)


def _is_definition(value: object) -> bool:
    return issubclass(type(value), _DEFINITIONS) or type(value).__module__ == "typing"


def _own_reduction(thing: object) -> Any:
    """What an object says about how it is pickled. Its methods may never have run before, so they are not trusted."""
    kind = type(thing)
    live = vars(thing) if kind.__dictoffset__ else {}
    before = dict(live)
    found = thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if not isinstance(found, tuple) or len(found) < 3 or not isinstance(found[2], dict):
        return found
    state = found[2]
    parts = [*found, None, None, None][:6]
    if state is live:
        # `state = self.__dict__` followed by `del state[...]` would take that from the user's own object.
        parts[2] = dict(state)
        live.clear()
        live.update(before)
    if hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__") and parts[5] is None:
        # A wrapper that passes attributes on would look for `__setstate__` in what it does not hold yet.
        parts[5] = set_all
    return tuple(parts)


def _words_in(code: CodeType) -> Iterator[str]:
    """The names of the globals, attributes and imports in a function and in those inside it."""
    for name in code.co_names:
        yield from name.split(".")
    if "eval" in code.co_names:
        loaded = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        yield from ("eval()" for name in loaded if name == "eval")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)


def _define(definitions: list[tuple[dict[str, object], str, object]], more: None) -> None:
    for names, key, value in definitions:
        names[key] = value
