"""Sends a workshop to another process, which must not run the user's script again."""

import io
import pickle
import sys
from contextlib import ExitStack
from typing import Any

import cloudpickle
import torch
from threadpoolctl import threadpool_limits

from gencallbacks._engines.workshop import Workshop
from gencallbacks._errors import Unfit, describe
from gencallbacks._train.code import is_users_file
from gencallbacks._train.namespaces import is_a


def pack(workshop: Workshop, with_code: bool = False) -> bytes:
    """Classes of the script or notebook travel by value; `with_code`, so do those of the user's other files."""
    switches = (
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.benchmark,
    )
    try:
        with ExitStack() as stack, io.BytesIO() as file:
            for name, module in list(sys.modules.items()) if with_code else ():
                own = is_users_file(vars(module).get("__file__")) if hasattr(module, "__dict__") else False
                fresh = name not in cloudpickle.list_registry_pickle_by_value()
                if own and fresh and module.__name__ == name and name.split(".")[0] != "gencallbacks":
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            _Pickler(file).dump((switches, workshop))
            return file.getvalue()
    except Exception as error:
        if with_code:
            return pack(workshop)
        raise Unfit(f"the module or its data cannot be pickled ({describe(error)})") from error


def unpack(parcel: bytes, gpu: int) -> Workshop:
    (dtype, precision, deterministic, warn_only, benchmark), workshop = pickle.loads(parcel)
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.backends.cudnn.benchmark = benchmark
    learner = workshop.copies.learner
    if learner.device.type == "cuda":
        learner.device = torch.device("cuda", gpu % torch.cuda.device_count())
    return workshop


def one_thread() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        # A Trainer would drag along the user's loggers and callbacks.
        return (_nothing, ()) if is_a(thing, "Trainer") else super().reducer_override(thing)


def _nothing() -> None:
    return None
