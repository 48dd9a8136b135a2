"""The linear algebra that fits need and NumPy lacks, and the conditions under which fits compute.

NumPy has no triangular solve, and it factors every matrix in float64. So these functions halve a matrix until it is
small, which leaves nearly all of the work to products in the matrix's own dtype.
"""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
from threadpoolctl import ThreadpoolController

from kvdelta.arrays import Array, ignoring_float_errors
from kvdelta.kernels import threads

_SMALL = 48  # A matrix of at most this many rows is left to LAPACK.


class _BlasLimit:
    """BLAS has one thread count for the whole process. The lowest that a fit asks for holds until all fits end."""

    def __init__(self) -> None:
        self._lock, self._fits, self._limits = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            blas = ThreadpoolController().select(user_api="blas")
            count = min([threads.count(), *(library["num_threads"] for library in blas.info())])
            self._limits.enter_context(blas.limit(limits=count))
            self._fits += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._fits -= 1
            if not self._fits:
                self._limits.close()


_blas_limit = _BlasLimit()


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Run a fit on no more threads than the calling thread's kernels use, and with no warnings of NaNs or overflows."""
    with _blas_limit, ignoring_float_errors():
        yield


def mean(x: Array, axis: int = 0) -> Array:
    """Return the mean along an axis, summed in float64. NumPy's float32 sums drift unless the axis is the last."""
    return np.asarray(x.sum(axis, np.float64) / x.shape[axis], x.dtype)


def cholesky(matrix: Array, ridge: float) -> Array | None:
    """Return the lower Cholesky factor of `matrix` with `ridge` added to its diagonal, or None if it has none."""
    lower = matrix.copy()
    np.fill_diagonal(lower, lower.diagonal() + ridge)
    try:
        _factor_in_place(lower)
    except np.linalg.LinAlgError:
        return None
    return lower if np.isfinite(lower.diagonal()).all() else None


def _factor_in_place(matrix: Array) -> None:
    if len(matrix) <= _SMALL:
        matrix[...] = np.linalg.cholesky(matrix)
        return
    half = len(matrix) // 2
    first, corner, second = matrix[:half, :half], matrix[:half, half:], matrix[half:, half:]
    _factor_in_place(first)
    _solve_in_place(first, corner, upper=False)
    second -= corner.T @ corner
    matrix[half:, :half], corner[...] = corner.T, 0
    _factor_in_place(second)


def solve_triangular(triangle: Array, targets: Array, *, upper: bool) -> Array:
    """Return the matrix `x` for which `triangle @ x` is `targets`."""
    x = targets.copy()
    _solve_in_place(triangle, x, upper)
    return x


def invert_triangular(triangle: Array, *, upper: bool) -> Array:
    inverse = np.eye(len(triangle), dtype=triangle.dtype)
    _solve_in_place(triangle, inverse, upper)
    return inverse


def _solve_in_place(triangle: Array, x: Array, upper: bool) -> None:
    if len(triangle) <= _SMALL:
        # An upper triangle is inverted with no exchange of rows, so its inverse is exactly triangular too.
        x[...] = (np.linalg.inv(triangle) if upper else np.linalg.inv(triangle.T).T) @ x
        return
    halves = slice(len(triangle) // 2), slice(len(triangle) // 2, None)
    first, second = reversed(halves) if upper else halves
    _solve_in_place(triangle[first, first], x[first], upper)
    x[second] -= triangle[second, first] @ x[first]
    _solve_in_place(triangle[second, second], x[second], upper)
