"""What tests do in a worker."""

import torch

from gencallbacks._replaced import replaced
from gencallbacks._workers import serve
from gencallbacks._workers.isolation import Isolation, Snapshot


def begin_patched(patches, *args):
    for patch in patches:
        serve._study.enter_context(replaced(*patch))
    serve.begin_study(*args)


def set_simulator(settings):
    for name, value in settings.items():
        setattr(torch._second_device, name, value)


def begin_on_simulator(settings, *args):
    serve._study.callback(set_simulator, {name: getattr(torch._second_device, name) for name in settings})
    set_simulator(settings)
    serve.begin_study(*args)


def in_a_worker(function, *args, data=()):
    """What a function gives in the sandbox. `data` is sent as a study's data is."""
    (snapshot := Snapshot()).take(*data)
    with Isolation(snapshot, torch.device("cpu")) as local:
        return local.call(function, *args)
