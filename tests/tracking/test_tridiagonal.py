import numpy as np
import pytest

from tdoanet.tracking.tridiagonal import Tridiagonal


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 12, 33])
def test_agrees_with_the_dense_inverse(count):
    random, size = np.random.default_rng(count), 4
    near = np.abs(np.arange(count)[:, None] - np.arange(count)) <= 1
    matrix = random.normal(size=(count * size,) * 2) * np.kron(near, np.ones((size, size)))
    matrix = matrix + matrix.T + 20 * np.eye(count * size)
    blocks, inverse = (m.reshape(count, size, count, size).swapaxes(1, 2) for m in (matrix, np.linalg.inv(matrix)))
    own, values = np.arange(count), random.normal(size=(count, size, 3))

    system = Tridiagonal(blocks[own, own], blocks[own[:-1], own[1:]])

    assert np.allclose(system.solve(values).reshape(-1, 3), np.linalg.solve(matrix, values.reshape(-1, 3)))
    diagonal, above = system.covariances()
    assert np.allclose(diagonal, inverse[own, own])
    assert np.allclose(above, inverse[own[:-1], own[1:]])
