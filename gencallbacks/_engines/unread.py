"""A stand-in for values that a fast engine does not compute, since ordinary steps only log them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torchmetrics import Metric

from gencallbacks._errors import EngineNotSupported
from gencallbacks._replaced import replaced
from gencallbacks._state.stubs import do_nothing, returning

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_PASSED_ON = (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")
_ACTS = ("bool", "int", "float", "index", "len", "iter", "contains", "hash", "array")


class Unread:
    """Whatever is computed from it is unread too. Code that would act on its value raises `EngineNotSupported`.

    >>> accuracy = Unread("a metric")
    >>> type(100 * accuracy.item()).__name__
    'Unread'
    >>> bool(accuracy > 0.9)
    Traceback (most recent call last):
    gencallbacks._errors.EngineNotSupported: the step acts on a metric
    """

    def __init__(self, what: str) -> None:
        self._what: str
        vars(self)["_what"] = what

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise EngineNotSupported(f"the step acts on {self._what}")

    def _itself(self, *args: object, **kwargs: object) -> "Unread":
        return self

    __call__ = __getitem__ = __round__ = _itself
    __setitem__ = __setattr__ = do_nothing

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.refuse if name == "backward" else self

    def __format__(self, specification: str) -> str:
        return "?"

    @classmethod
    def __torch_function__(
        cls, func: object, types: object, args: object = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        found: list[Unread] = []
        apply_to_collection([args, kwargs], Unread, found.append)
        name = getattr(func, "__name__", "")
        in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
        return found[0].refuse() if in_place or "out" in (kwargs or {}) else found[0]


for _names, _method in ((_PASSED_ON, Unread._itself), (_ACTS, Unread.refuse)):
    for _name in _names:
        setattr(Unread, f"__{_name}__", _method)


@contextmanager
def metrics_unread(module: nn.Module) -> Iterator[None]:
    """Turn a module's torchmetrics off. They cost as much as a small step, and no stack can run them."""
    result = returning(Unread("a metric"))
    stubs = {"forward": result, "compute": result, "update": do_nothing}
    with ExitStack() as undo:
        for metric in (part for part in module.modules() if isinstance(part, Metric)):
            for name, stub in stubs.items():
                undo.enter_context(replaced(metric, name, stub))
        yield
