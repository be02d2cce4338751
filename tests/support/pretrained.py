"""The pretrained network of the shipped configs, for tests that must skip where it cannot be downloaded."""

from functools import cache

import pytest

NETWORK = "resnet18.a1_in1k"


@cache
def _failure():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(f"timm/{NETWORK}", "model.safetensors")
    except Exception as error:
        return type(error).__name__
    return None


def skip_without_weights():
    pytest.importorskip("timm")
    if failure := _failure():
        pytest.skip(f"the weights of {NETWORK} cannot be downloaded ({failure})")
