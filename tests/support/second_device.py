"""A simulated GPU: torch's own "cuda" or "mps" device, computed on the CPU and as strict as the real one.

    from tests.support import second_device
    gpu = second_device.install("cuda")     # first of all; `Trainer(accelerator="cuda")` now works

    python tests/support/second_device.py cuda -m pytest tests/gpu   # or any Python command line

Its tensors are plain `torch.Tensor`s whose memory is the host's, so Lightning's own accelerators, autocast, GradScaler,
vmap, pickling and autograd's device threads all take their real paths. One kernel stands in for all of the device's: it
checks the arguments as the device would, and calls the CPU's kernel on the same memory.

It needs Linux and a C++20 compiler, and is written against torch 2.14's headers. Its first use compiles the C++ into
~/.cache/second_device, or into SECOND_DEVICE_CACHE. It cannot be taken out of a process again, and Python processes
that are started later get it too. It has no cuDNN, streams, sparse tensors, NCCL or Triton, and times mean nothing.
"""

import ctypes
import hashlib
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_VARIABLE = "SECOND_DEVICE"
_FILE = os.path.abspath(__file__)
_MOST = 8


class Device(ctypes.Structure):
    """The simulator's settings and counters. All but `count` may be changed at any time.

    Attributes:
        count: The number of devices.
        capacity: Each one's bytes. Beyond them, `torch.OutOfMemoryError` is raised.
        tf32: Whether products and convolutions round their inputs to TF32 where torch's flags allow it, as recent
            NVIDIA cards do. Without it and `noise`, results are bit for bit the CPU's.
        noise: The relative error that is added to their results. It is new on each call, as with atomic adds. Under
            `torch.use_deterministic_algorithms` it depends only on the shapes, as the choice of a kernel does.
        kernels: How many have run.
        waits: How often the host has waited for a result: `item`, `cpu`, `nonzero` and their like.
        uploads: How many blocking copies went to the device. Each of them waits too.
        allocated: The bytes in use on each device.
        peak: The most that were.
        reserved: The most that were since `empty_cache`.
        touched: Which devices have held anything. On a real one, that leaves a context of some hundred MB.
    """

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("count", "capacity", "tf32", "kernels", "waits", "uploads")),
        *((name, ctypes.c_int64 * _MOST) for name in ("allocated", "peak", "reserved", "touched")),
        ("noise", ctypes.c_double),
    )


_SOURCE = Path(_FILE).with_suffix(".cpp").read_text()

# Python runs a module of this name at its start. It installs the device as soon as torch has been imported.
_SITECUSTOMIZE = f"""
import importlib.util, json, os, runpy, sys

class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or {_VARIABLE!r} not in os.environ:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            settings = json.loads(os.environ[{_VARIABLE!r}])
            runpy.run_path(settings.pop("file"))["install"](**settings)

        spec.loader.exec_module = load_and_install
        return spec

sys.meta_path.insert(0, AfterTorch())
"""


def install(kind: str = "cuda", count: int = 1, capacity: int = 2**34, tf32: bool = False, noise: float = 0) -> Device:
    """Give this process `count` devices of the kind "cuda" or "mps", and return their `Device`.

    "mps" differs in that there is one, float64 raises, and so does a lack of memory as a plain RuntimeError.
    A later call returns the same `Device`, as it is.
    """
    import torch

    if (installed := getattr(torch, "_second_device", None)) is not None:
        return installed
    if kind not in ("cuda", "mps") or not 1 <= count <= (_MOST if kind == "cuda" else 1):
        raise ValueError(f"There can be 1 to {_MOST} devices of the kind 'cuda', or one of 'mps'.")
    library = ctypes.PyDLL(str(_built(torch)))
    library.install.restype, library.default_generator.restype = ctypes.POINTER(Device), ctypes.py_object
    library.in_bad_fork.restype = ctypes.c_bool
    device = torch._second_device = library.install(kind == "mps", count).contents
    device.capacity, device.tf32, device.noise = capacity, tf32, noise
    (_pose_as_cuda if kind == "cuda" else _pose_as_mps)(torch, library, device)
    _allocate_through_kernels(torch, kind)
    _pass_on({"kind": kind, "count": count, "capacity": capacity, "tf32": tf32, "noise": noise})
    return device


def _cache() -> Path:
    folder = Path(os.environ.get("SECOND_DEVICE_CACHE") or Path.home() / ".cache" / "second_device")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _built(torch: Any) -> Path:
    """The library for this source, torch and Python."""
    digest = hashlib.sha256(f"{_SOURCE}{torch.__version__}{sys.version}".encode()).hexdigest()[:16]
    if not (path := _cache() / f"{digest}.so").exists():
        root, draft = Path(torch.__file__).parent, path.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), "-x", "c++", "-", "-std=c++20", "-shared", "-fPIC", "-w", "-o", draft]
        command += [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
        command += ["-ltorch_python", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        subprocess.run(command, input=_SOURCE.encode(), check=True)
        draft.replace(path)
    return path


def _pass_on(settings: dict[str, Any]) -> None:
    """Have Python processes that start from now on install the same device."""
    (folder := _cache() / hashlib.sha256(_SITECUSTOMIZE.encode()).hexdigest()[:16]).mkdir(exist_ok=True)
    if not (path := folder / "sitecustomize.py").exists():
        (draft := path.with_suffix(f".{os.getpid()}")).write_text(_SITECUSTOMIZE)
        draft.replace(path)
    paths = dict.fromkeys(filter(None, [str(folder), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]))
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ[_VARIABLE] = json.dumps({**settings, "file": _FILE})


def _pose_as_cuda(torch: Any, library: Any, device: Device) -> None:
    """Replace the calls into the driver. `torch.cuda`'s own lazy start and seeding stay as they are."""
    cuda = torch.cuda

    def start() -> None:
        library.initialise()
        cuda.default_generators = tuple(map(library.default_generator, range(device.count)))

    def index_of(which: Any) -> int:
        return cuda._utils._get_device_index(which, optional=True)

    def empty_cache() -> None:
        device.reserved[:] = device.allocated[:]

    def reset_peak(which: Any = None) -> None:
        device.peak[index_of(which)] = device.allocated[index_of(which)]

    def synchronize() -> None:
        device.waits += 1

    card = {"name": "Simulated GPU", "major": 8, "minor": 0, "multi_processor_count": 1}
    vars(torch._C).update(
        _cuda_init=start,
        _cuda_getDeviceCount=lambda: device.count,
        _cuda_getDevice=lambda: library.exchange_device(-1),
        _cuda_setDevice=lambda index: (cuda._lazy_init(), library.exchange_device(index)),
        _cuda_synchronize=synchronize,
        _cuda_emptyCache=empty_cache,
        _cuda_clearCublasWorkspaces=lambda: None,
    )
    vars(cuda).update(
        _cudart=cuda._cudart or object(),
        _is_in_bad_fork=library.in_bad_fork,
        _device_count_nvml=lambda: device.count,
        _cached_device_count=None,
        _exchange_device=library.exchange_device,
        _maybe_exchange_device=library.exchange_device,
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda which=None: SimpleNamespace(**card, total_memory=device.capacity),
        memory_allocated=lambda which=None: device.allocated[index_of(which)],
        max_memory_allocated=lambda which=None: device.peak[index_of(which)],
        memory_reserved=lambda which=None: device.reserved[index_of(which)],
        reset_peak_memory_stats=reset_peak,
        mem_get_info=lambda which=None: (device.capacity - device.reserved[index_of(which)], device.capacity),
    )
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    _unfuse_recurrent_cells(torch)


def _unfuse_recurrent_cells(torch: Any) -> None:
    """Without cuDNN, CUDA's LSTM and GRU use fused cells, for which the CPU has no kernel."""

    def biased(gates: Any, bias: Any) -> Any:
        return gates if bias is None else gates + bias

    def lstm(from_input: Any, from_hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
        enter, forget, new, out = (biased(from_input, input_bias) + biased(from_hidden, hidden_bias)).chunk(4, -1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
        return out.sigmoid() * cell.tanh(), cell, cell.new_empty(0)

    def gru(from_input: Any, from_hidden: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
        ours, theirs = biased(from_input, input_bias).chunk(3, -1), biased(from_hidden, hidden_bias).chunk(3, -1)
        new = (ours[2] + (ours[0] + theirs[0]).sigmoid() * theirs[2]).tanh()
        return new + (ours[1] + theirs[1]).sigmoid() * (hidden - new), hidden.new_empty(0)

    library = torch._second_device_cells = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for key in ("AutogradCUDA", "CUDA"):
            library.impl("_thnn_fused_lstm_cell", lstm, key)
            library.impl("_thnn_fused_gru_cell", gru, key)


def _pose_as_mps(torch: Any, library: Any, device: Device) -> None:
    import platform

    # Lightning looks for Apple's processor.
    platform.processor = lambda: "arm"
    torch.backends.mps.is_available.cache_clear()
    vars(torch._C).update(
        _has_mps=True,
        _mps_is_available=lambda: True,
        _mps_is_on_macos_or_newer=lambda major, minor: True,
        _mps_get_default_generator=lambda: library.default_generator(0),
        _mps_deviceSynchronize=lambda: setattr(device, "waits", device.waits + 1),
        _mps_emptyCache=lambda: device.reserved.__setitem__(0, device.allocated[0]),
        _mps_currentAllocatedMemory=lambda: device.allocated[0],
        _mps_driverAllocatedMemory=lambda: device.reserved[0],
        _mps_recommendedMaxMemory=lambda: device.capacity,
    )
    torch.mps._is_in_bad_fork = library.in_bad_fork


def _allocate_through_kernels(torch: Any, kind: str) -> None:
    """Bare storages, which `deepcopy` and `torch.load` make, and pinned memory would come from the real driver."""

    def new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
        if torch.device(kwargs.get("device") or "cpu").type != kind:
            return torch._C.StorageBase.__new__(cls, *args, **kwargs)
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    torch.UntypedStorage.__new__ = staticmethod(new_storage)
    torch.Tensor.pin_memory = lambda self, device=None: self.clone()


if __name__ == "__main__":
    _pass_on({"kind": sys.argv[1]})
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
