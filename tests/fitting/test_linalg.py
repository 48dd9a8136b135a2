"""The linear algebra of fits, against LAPACK's in float64, and the threads that a fit takes."""

import numpy as np
import pytest
import threadpoolctl

from kvdelta.fitting import linalg
from kvdelta.kernels import threads


@pytest.mark.parametrize("size", [1, 48, 49, 211])
def test_factors_and_solutions_are_lapacks_and_stay_in_float32(size):
    x = np.random.default_rng(size).standard_normal((size, 300), np.float32)
    covariance = x @ x.T / 300
    lower = linalg.cholesky(covariance, 0.01)
    found = [(lower, np.linalg.cholesky(covariance + 0.01 * np.eye(size)))]
    for triangle, upper in ((lower, False), (lower.T, True)):
        inverse = np.linalg.inv(triangle.astype(np.float64))
        found.append((linalg.invert_triangular(triangle, upper=upper), inverse))
        found.append((linalg.solve_triangular(triangle, x, upper=upper), inverse @ x))
    for ours, exact in found:
        np.testing.assert_allclose(ours, exact.astype(np.float32), atol=1e-4, strict=True)


@pytest.mark.parametrize("entry", [-1, np.nan, np.inf])
def test_a_matrix_that_is_not_positive_definite_has_no_factor(entry):
    matrix = np.eye(100, dtype=np.float32)
    matrix[70, 70] = entry
    with linalg.fitting():
        assert linalg.cholesky(matrix, 0.01) is None


def test_blas_keeps_to_the_fewest_threads_until_the_last_of_two_fits_ends():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    if not blas.info():
        pytest.skip("This BLAS has no thread count to set.")

    def counts():
        return {library["num_threads"] for library in blas.info()}

    first, second = linalg.fitting(), linalg.fitting()
    with blas.limit(limits=2), np.errstate():
        with threads.using(1):
            first.__enter__()
        with threads.using(2):
            second.__enter__()
        assert counts() == {1}
        first.__exit__(None, None, None)
        assert counts() == {1}
        second.__exit__(None, None, None)
        assert counts() == {2}
