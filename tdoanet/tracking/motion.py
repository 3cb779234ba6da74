"""The transition model: nearly constant velocity (Bar-Shalom, Li and Kirubarajan, 2001, section 6.2).

Along each axis the acceleration is white noise of spectral density q, in m²/s³, so the velocity is a random walk. Over
a time t, the state (position, velocity) moves by F = [[1, t], [0, 1]] and gains the covariance

    Q = q · [[t³/3, t²/2], [t²/2, t]].

The filter and the smoother both use it, and both estimate q from the measurements.
"""

import numpy as np


def transition(elapsed: np.ndarray | float) -> np.ndarray:
    """F for one axis, ``(..., 2, 2)``."""
    return np.eye(2) + np.multiply.outer(elapsed, [[0, 1], [0, 0]])


def process_noise(elapsed: np.ndarray | float) -> np.ndarray:
    """Q / q for one axis, ``(..., 2, 2)``. Time may also run backwards."""
    powers = np.array([[3, 2], [2, 1]])
    return np.power.outer(elapsed, powers) * np.sign(elapsed)[..., None, None] / powers


def on_axes(matrices: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """``(..., 2, 2)`` matrices for a state of the positions, then the velocities, with each axis's factor."""
    blocks = matrices[..., :, None, :, None] * np.diag(axes)[:, None]
    return blocks.reshape(*matrices.shape[:-2], 2 * len(axes), 2 * len(axes))
