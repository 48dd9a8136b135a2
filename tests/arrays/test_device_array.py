"""A `DeviceArray` gives NumPy's shapes, dtypes and bits, or refuses. Here it wraps tensors of the CPU."""

import itertools
import operator

import numpy as np
import pytest
import torch

from kvdelta import arrays
from kvdelta.arrays import BF16, FP8_E4M3, FP8_E5M2, FP16, FP32, device, tensors
from kvdelta.arrays.device import DeviceArray

DTYPES = (bool, np.uint8, np.int8, np.int32, np.int64, np.float32, np.float64)
NUMBERS = (3, 0.1, np.float32(0.7), np.float64(0.3), np.int64(5))


def sample(dtype, shape=(4, 6, 8), seed=0):
    numbers = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return (numbers.standard_normal(shape) * 9).astype(dtype)
    return numbers.integers(0 if dtype is bool else -99, 2 if dtype is bool else 99, shape).astype(dtype)


def wrapped(x):
    return DeviceArray(tensors.as_tensor(x.copy())) if isinstance(x, np.ndarray) else x


def facts(x):
    if isinstance(x, list):
        return [facts(each) for each in x]
    return x.shape, x.dtype, (tensors.as_array(x.tensor) if isinstance(x, DeviceArray) else x).tobytes()


def check(function, *inputs):
    expected = facts(function(*inputs))
    assert facts(function(*map(wrapped, inputs))) == expected, [getattr(x, "dtype", x) for x in inputs]


@pytest.mark.parametrize("ufunc", [x for x in device._UFUNCS if x is not np.matmul], ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_promote_and_round_as_numpys(ufunc):
    firsts, seconds = ([sample(dtype, shape, len(shape)) for dtype in DTYPES[1:]] for shape in ((4, 6, 8), (6, 1)))
    if "shift" in ufunc.__name__:
        firsts, seconds = ([x % 7 for x in each] for each in (firsts, seconds))
    if ufunc is np.floor_divide:
        firsts, seconds = ([x + (x == 0) for x in each] for each in (firsts, seconds))
    pairs = [*itertools.product(firsts, [*seconds, *NUMBERS]), *itertools.product(NUMBERS, firsts)]
    checked = 0
    for inputs in pairs if ufunc.nin == 2 else zip(firsts):
        with arrays.ignoring_float_errors():
            try:
                result = ufunc(*inputs)
            except TypeError:
                with pytest.raises(TypeError):
                    ufunc(*map(wrapped, inputs))
                continue
            if not np.isnan(result).any():
                check(ufunc, *inputs)
                checked += 1
    assert checked


OPERATIONS = {
    "sum": lambda x: [x.astype(np.int8).sum(), x.astype(bool).sum(1), x.astype(np.uint8).sum((0, 2), keepdims=True)],
    "wrapping sum": lambda x: x.astype(np.int32).sum(1, dtype=np.int8),
    "all": lambda x: [x.all(), (x > 2).all(), (x <= 255.0).all()],
    "round": lambda x: (x / 2).round(),
    "argmin": lambda x: x.argmin(1),
    "max": lambda x: [x.max(), x.max(-1, keepdims=True), x.max((0, 1))],
    "clip": lambda x: [x.clip(1, 5), x.clip(min=0.1), np.clip(x, None, np.float32(2.5))],
    "matmul": lambda x: x.astype(np.int8)[0] @ x.astype(np.int8).astype(FP32)[1].T,
    "astype": lambda x: [x.astype(FP32).astype(dtype) for dtype in (BF16, FP16, FP8_E4M3, FP8_E5M2)],
    "views": lambda x: [x.view(np.uint8), x.reshape(-1, 3), x.reshape((2, -1)), x.transpose(1, 0, 2), x.swapaxes(0, 2)],
    "slices": lambda x: [x[1], x[..., None, 1::2], x[:, -2:], *x],
    "gathers": lambda x: [x[[2, 0]], x[:, np.array([5, 1], np.uint8)], x[1, :, np.arange(3)], x[x > 2], x[[1], :, [2]]],
    "take": lambda x: [x.take(np.array([[9, -1]])), np.take(x, [3, 0], -2)],
    "joins": lambda x: [np.concatenate([x, x.astype(FP32)], -1), np.stack([x, x], 1)],
    "split": lambda x: [*np.split(x, 2, -1), *np.split(x, [1, 1, 9], 1)],
    "where": lambda x: [np.where(x > 1, x, 0.0), np.where(x > 1, 2, x), np.where(x, x, x / 3), np.where(x, 0.1, 2)],
    "likes": lambda x: [np.zeros_like(x), np.ones_like(x, FP16), np.full_like(x, 7), np.broadcast_to(x[0], (2, 6, 8))],
}


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", OPERATIONS)
def test_functions_and_methods_give_numpys_results(name, dtype):
    check(OPERATIONS[name], sample(dtype))


def test_a_view_is_described_as_numpy_describes_it():
    whole = sample(FP32).astype(BF16)
    ours, theirs = (x[1:, :, ::2].swapaxes(0, 1) for x in (wrapped(whole), whole))
    describe = operator.attrgetter("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "device")
    assert describe(ours) == describe(theirs) and len(ours) == 6 and ours.tolist() == theirs.tolist()
    for change in (arrays.contiguous, lambda x: x.copy(), lambda x: x.astype(FP32, order="C")):
        assert describe(change(ours)) == describe(change(theirs))


@pytest.mark.parametrize("inference", [False, True])
def test_writes_reach_the_tensor_in_any_mode(inference):
    def write(x):
        copies = [x.copy(), x.astype(FP32)]
        x[0], x[1, :, 2], x[[3, 2], 1:3] = 0.1, x[2, :, 3].astype(np.int8), x[:2, 4:].astype(np.float64)
        x[:, 1] += x[:, 2].astype(np.float64) / 3
        x /= 7
        return [x, *copies]

    with torch.inference_mode(inference):
        ours = DeviceArray(torch.from_numpy(sample(FP32)).clone())
    assert ours.tensor.is_inference() == inference and facts(write(ours)) == facts(write(sample(FP32)))


@pytest.mark.parametrize(
    "wrong",
    [
        np.asarray,
        np.exp,
        np.sort,
        np.add.reduce,
        lambda x: x + sample(FP32),
        lambda x: np.add(x, x, out=sample(FP32)),
        lambda x: np.add(x, x, dtype=np.float64),
        lambda x: np.concatenate([sample(FP32), x]),
        lambda x: np.arange(9)[x.astype(np.int32)],
        lambda x: operator.iadd(x.astype(np.int32), x),
    ],
)
def test_anything_else_is_refused(wrong):
    with pytest.raises(TypeError):
        wrong(wrapped(sample(FP32)))


@pytest.mark.parametrize("dtype", [BF16, FP8_E4M3, FP8_E5M2, FP32])
@pytest.mark.parametrize("writeable", [False, True])
def test_an_array_of_the_host_shares_its_memory_with_its_tensor(dtype, writeable):
    whole = sample(FP32).astype(dtype)
    whole.flags.writeable = writeable
    for x in (whole, whole[1:, ::2], np.broadcast_to(whole[0, 0], (3, 8)), np.empty((2, 0, 4), dtype)):
        tensor = tensors.as_tensor(x)
        assert arrays.dtype_of(tensor.dtype) == dtype and facts(arrays.of(tensor)) == facts(x)
        assert np.shares_memory(arrays.of(tensor), x) == bool(x.size)
        assert tensor.view(torch.uint8).nbytes == x.nbytes
