"""Symmetric block-tridiagonal equations, by cyclic reduction.

Every second unknown is eliminated at once, which leaves equations of the same kind and half the size. It does the work
of a Rauch-Tung-Striebel smoother in log₂(n) batched steps, in place of n small ones.
"""

import numpy as np


class Tridiagonal:
    """The factors of a matrix with the ``(n, b, b)`` blocks ``diagonal``, and the ``(n − 1, b, b)`` ``above`` them."""

    def __init__(self, diagonal: np.ndarray, above: np.ndarray) -> None:
        self.count = len(diagonal)
        if self.count == 1:
            self.inverse = np.linalg.inv(diagonal)
            return
        if self.count % 2 == 0:  # a last block on its own gives every odd one two neighbours
            diagonal, above = np.concatenate([diagonal, np.eye(above.shape[1])[None]]), _padded(above)
        self.inverse = np.linalg.inv(diagonal[1::2])
        self.left, self.right = self.inverse @ above[::2].mT, self.inverse @ above[1::2]
        even = diagonal[::2].copy()
        even[:-1] -= above[::2] @ self.left
        even[1:] -= above[1::2].mT @ self.right
        size = (self.count + 1) // 2
        self.rest = Tridiagonal(even[:size], -(above[::2] @ self.right)[: size - 1])

    def solve(self, values: np.ndarray) -> np.ndarray:
        """For ``(n, b, columns)`` right-hand sides."""
        if self.count == 1:
            return self.inverse @ values
        odd, even = values[1::2], self._even(values[::2].copy())
        even[:-1] -= self.left.mT @ odd
        even[1:] -= self.right.mT @ odd
        even = self._even(self.rest.solve(even[: self.rest.count]))
        return self._merged(even, self.inverse @ odd - self.left @ even[:-1] - self.right @ even[1:], self.count)

    def covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """The same blocks of the inverse."""
        if self.count == 1:
            return self.inverse, self.inverse[:0]
        even, across = map(self._even, self.rest.covariances())
        left = -self.left @ even[:-1] - self.right @ across.mT
        right = -self.left @ across - self.right @ even[1:]
        odd = self.inverse - left @ self.left.mT - right @ self.right.mT
        return self._merged(even, odd, self.count), self._merged(left.mT, right, self.count - 1)

    def _even(self, blocks: np.ndarray) -> np.ndarray:
        return blocks if self.count % 2 else _padded(blocks)

    @staticmethod
    def _merged(even: np.ndarray, odd: np.ndarray, count: int) -> np.ndarray:
        merged = np.empty((len(even) + len(odd), *even.shape[1:]))
        merged[::2], merged[1::2] = even, odd
        return merged[:count]


def _padded(blocks: np.ndarray) -> np.ndarray:
    return np.concatenate([blocks, np.zeros((1, *blocks.shape[1:]))])
