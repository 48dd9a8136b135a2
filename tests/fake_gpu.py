"""A CUDA device for machines without one. Its tensors are the CPU's, marked; its programs run in Triton's interpreter.

It refuses what CUDA would, notes the float operations that CUDA may round differently, and checks every address that
a program touches.
"""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

DEVICE = torch.device("cuda", 0)

_MIXING = {"copy_", "view_as", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
_EXACT = {  # They move or compare values, or are one IEEE operation.
    *("__get__", "__getitem__", "__setitem__", "as_tensor", "broadcast_tensors", "cat", "chunk", "clone", "contiguous"),
    *("copy_", "detach", "empty", "empty_like", "expand", "flatten", "index_select", "new_empty", "new_full"),
    *("new_ones", "new_tensor", "new_zeros", "ones_like", "pad", "permute", "repeat_interleave", "reshape", "split"),
    *("take", "tensor", "transpose", "unbind", "unflatten", "view", "where", "zeros", "bfloat16", "double", "float"),
    *("abs", "add", "add_", "amax", "clamp", "clamp_", "copysign", "maximum", "mul", "mul_", "round", "square", "sub"),
    *("zeros_like", "half", "full", "stack", "index_copy_", "clamp_min", "clamp_max", "floor"),
}
_UNFILLED = {"empty", "empty_like", "new_empty"}


def _placed(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_exact(name, args, result):
    if name == "div":  # CUDA multiplies by the reciprocal of a divisor that is on the host.
        return isinstance(args[1], Tensor) and _placed(args[1])
    if name == "sum" and result.dtype == torch.float64:  # Only `Fidelity` has these, and they feed no probability.
        return True
    if name in ("sum", "matmul"):  # The order is free only if no partial sum is rounded.
        sizes = [x.double().abs() for x in _tensors(args)]
        most = getattr(torch, name)(*sizes, *args[len(sizes) :])
        return all(x.equal(x.round()) for x in sizes) and bool((most <= 2 / torch.finfo(result.dtype).eps).all())
    return name in _EXACT


class FakeGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.inexact, self.readbacks = set(), 0
        self.launches = []  # The names of programs, and of torch's operations, that the device has run.
        self.addressed = []  # Tensors whose addresses were taken, and which the next launches may therefore touch.
        self.has_launched = False
        self.is_busy = False  # Whether work has been queued since the host last waited.
        self.runs_programs = True  # If not, launches are only counted, which is quick at any size.

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs, inputs = func.__name__, dict(kwargs or {}), _tensors((args, kwargs))
        placed = [_placed(tensor) for tensor in inputs]
        if name == "__get__" and func.__self__.__name__ == "device" and placed[0]:
            return DEVICE
        if func == torch.Tensor.is_cpu.__get__:
            return not placed[0]
        if name == "data_ptr" and placed[0]:
            self.addressed, self.has_launched = [] if self.has_launched else self.addressed, False
            self.addressed.append(args[0])
        kwargs.pop("pin_memory", None)
        target = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to":
            named = [arg for arg in args[1:] if isinstance(arg, torch.device | str)]
            target = next(iter(named), ("cuda" if placed[1] else "cpu") if placed[1:] else target)
            args = [torch.device("cpu") if isinstance(arg, torch.device | str) else arg for arg in args]
        if name == "_parse_to" or not (any(placed) or target):
            return func(*args, **kwargs)
        if kwargs.get("device"):
            kwargs["device"] = "cpu" if torch.device(target).type == "cuda" else target
        if name in ("numpy", "__array__"):
            raise TypeError("A CUDA tensor cannot be converted to NumPy.")
        beside_host = any(placed) and any(x.ndim and not on for x, on in zip(inputs, placed, strict=True))
        if (beside_host and name not in {*_MIXING, "to"}) or (name == "__getitem__" and not placed[0]):
            raise RuntimeError(f"{name} was given tensors on two devices.")

        on_gpu = torch.device(target).type == "cuda" if target else placed[0] if name in _MIXING else True
        is_read = any(placed) and (not on_gpu or name in ("item", "tolist", "__bool__", "__int__", "__float__"))
        self.readbacks += is_read
        result = func(*args, **kwargs)
        if target and inputs and on_gpu != placed[0]:
            result = result.clone()
        fresh = any(x.numel() and not _placed(x) for x in _tensors(result)) and name not in _UNFILLED
        writes = name == "__setitem__" or "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
        is_transfer = name in ("to", "copy_") and not all(placed)
        self.launches += [name] * (on_gpu and (fresh or writes) and not is_transfer)
        if is_read or is_transfer:
            self.is_busy = bool(kwargs.get("non_blocking"))
        else:
            self.is_busy |= on_gpu and (fresh or writes)
        for tensor in _tensors(result) if on_gpu else ():
            tensor.untyped_storage().on_gpu = True
            if tensor.is_floating_point() and name != "to" and not _is_exact(name, args, result):
                self.inexact.add(name)
        return result


@contextlib.contextmanager
def _interpreting(fake):
    builder, launch, call = (
        interpreter.interpreter_builder,
        interpreter.GridExecutor.__call__,
        interpreter.InterpretedFunction.__call__,
    )
    starts, stops, called = np.zeros(0), np.zeros(0), set()

    def checked_launch(executor, *args, **kwargs):
        nonlocal starts, stops
        with torch._C.DisableTorchFunction():
            fake.launches.append(executor.fn.__name__)
            fake.is_busy = True
            if not fake.runs_programs:
                return None
            tensors, fake.has_launched = _tensors(args) + fake.addressed, True
            assert all(map(_placed, tensors)), f"{executor.fn.__name__} was given a tensor on the host."
            spans = sorted((x.data_ptr(), x.data_ptr() + _extent(x)) for x in tensors if x.numel())
            starts, stops = np.array([(0, 0), *spans], np.uint64).T
            stops = np.maximum.accumulate(stops)
            return launch(executor, *args, **kwargs)

    def check(pointers, mask):
        touched = pointers.data[mask.data]
        assert (touched < stops[starts.searchsorted(touched, "right") - 1]).all(), "A program left its tensors."

    def load(pointers, mask, *rest):
        check(pointers, mask)
        return type(builder).create_masked_load(builder, pointers, mask, *rest)

    def store(pointers, values, mask, *rest):
        check(pointers, mask)
        return type(builder).create_masked_store(builder, pointers, values, mask, *rest)

    def quick_call(function, *args, **kwargs):
        """The interpreter would otherwise spend most of its time patching `triton.language` again."""
        if function.fn in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function.fn)
        return call(function, *args, **kwargs)

    options = dataclasses.replace(builder.options, sanitize_overflow=False)  # Its checks are computed, and never made.
    with (
        mock.patch.multiple(builder, create_masked_load=load, create_masked_store=store, options=options),
        mock.patch.object(interpreter.GridExecutor, "__call__", checked_launch),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", quick_call),
    ):
        yield


@contextlib.contextmanager
def refusing_races():
    """Fail if two threads touch an address with no barrier between, and one writes it. The interpreter hides that.

    It suits programs with a thread for each element of their tensors. All threads load a scalar, and one stores it.
    """
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    load, store, touches, barriers = builder.create_masked_load, builder.create_masked_store, {}, 0

    def touch(pointers, mask, writes):
        for thread in np.flatnonzero(mask.data).tolist():
            own = builder.grid_idx, barriers, thread if pointers.data.size > 1 else "all"
            readers, writers = touches.setdefault(int(pointers.data.flat[thread]), (set(), set()))
            for other in (readers | writers if writes else writers) - {own}:
                is_flag = writes and other in writers and own[2] == other[2] == "all"
                assert is_flag or (other[0] == own[0] and other[1] < own[1]), "Two threads race for an address."
            (writers if writes else readers).add(own)

    def barrier():
        nonlocal barriers
        barriers += 1

    watched = {
        "create_masked_load": lambda at, mask, *rest: touch(at, mask, False) or load(at, mask, *rest),
        "create_masked_store": lambda at, x, mask, *rest: touch(at, mask, True) or store(at, x, mask, *rest),
        "create_barrier": barrier,
    }
    with (
        mock.patch.multiple(builder, **watched),
        mock.patch.object(interpreter.GridExecutor, "__call__", lambda *x, **y: touches.clear() or launch(*x, **y)),
    ):
        yield


def _extent(x):
    return (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))) * x.itemsize


@contextlib.contextmanager
def plugged_in():
    fake = FakeGPU()
    queues = dict.fromkeys(("synchronize", "Event", "Stream", "stream"), mock.DEFAULT)
    current = mock.Mock(synchronize=lambda: setattr(fake, "is_busy", False))
    with (
        _interpreting(fake),
        mock.patch.multiple(torch.cuda, current_stream=lambda _=None: current, is_available=lambda: False, **queues),
        mock.patch.object(Tensor, "record_stream"),
        fake,
    ):
        yield fake
