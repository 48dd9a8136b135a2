"""When the triton back end is chosen, and what happens when it cannot be trusted."""

import functools
import importlib.util
import warnings

import numpy as np
import pytest
import torch
from goldens import open_codec, raw_path
from gpu import DEVICE, GPU, INTERPRETED

from kvdelta import KVCache, kernels
from kvdelta.arrays import CPU
from kvdelta.cache.row_digests import row_digest
from kvdelta.errors import UsageError
from kvdelta.kernels import selftest
from kvdelta.kernels.triton import launch, products


@pytest.fixture
def first_use(monkeypatch):
    for name in ("_triton", "_for_gpu"):
        monkeypatch.setattr(kernels, name, functools.cache(getattr(kernels, name).__wrapped__))


@pytest.mark.parametrize("name", kernels.available())
def test_the_golden_values_are_the_cpus(name):
    assert {case: selftest.digest(kernels.select(name), case) for case in selftest.GOLDEN} == selftest.GOLDEN


def test_the_device_chooses_unless_a_back_end_is_forced(triton, monkeypatch):
    assert kernels.select(device="cuda") is triton and triton.device == GPU
    assert kernels.select(device=CPU) is kernels.host(triton) is kernels.select(kernels.available()[-1])
    monkeypatch.setenv("KVDELTA_KERNELS", "portable")
    assert kernels.select(device=GPU).name == "portable"
    monkeypatch.setenv("KVDELTA_KERNELS", "triton")
    assert (kernels.select().name, kernels.select().device) == ("triton", CPU if INTERPRETED else GPU)


def test_forced_kernels_code_a_cache_of_the_host(monkeypatch):
    kv = KVCache.load(raw_path("bf16")).slice(0, 1)
    blob = open_codec("static").compress(kv)
    monkeypatch.setenv("KVDELTA_KERNELS", "triton")
    assert open_codec("static").decompress(blob).same_bits(kv)


def test_forcing_it_without_a_gpu_or_the_interpreter_is_refused(first_use, monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=r"no CUDA device.*TRITON_INTERPRET=1.*unset KVDELTA_KERNELS"):
        kernels.select("triton")


def one_place_off(patch):
    rms = products.rms
    patch.setattr(products, "rms", lambda *arguments: (rms(*arguments).view(np.int32) + 1).view(np.float32))


def cannot_compile(patch):
    def refuse(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    patch.setattr(products, "launch", refuse)


def not_installed(patch):
    find = importlib.util.find_spec
    patch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "triton" else find(name, *rest))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(one_place_off, "self-test of products"), (cannot_compile, "C compiler"), (not_installed, "not installed")],
)
def test_a_fault_falls_back_to_the_cpu_with_one_warning(fake, first_use, monkeypatch, fault, cause):
    codec, kv = open_codec("linear@1"), KVCache.load(raw_path("bf16"))
    blob = codec.compress(kv)
    fault(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        restored = codec.decompress(blob, device=DEVICE)
        assert restored.device == DEVICE and restored.same_bits(codec.decompress(blob))
        assert codec.compress(kv.to(DEVICE)) == blob
        assert row_digest(kv.to(DEVICE), 3, 9) == row_digest(kv, 3, 9)
    assert len(caught) == 1 and cause in str(caught[0].message)
    with pytest.raises(UsageError, match=cause):
        kernels.select("triton", GPU)
