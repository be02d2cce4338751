"""What tests do in a worker."""

from gencallbacks._isolation import serve
from gencallbacks._replaced import replaced


def begin_patched(patches, *args):
    for patch in patches:
        serve._study.enter_context(replaced(*patch))
    serve.begin_study(*args)
