import numpy as np

from tdoanet.tracking.buffer import Buffer


def test_reads_between_samples_along_a_changing_shift():
    def tone(samples):
        return np.sin(2 * np.pi * 0.2 * samples)

    buffer, offsets = Buffer(2, 1000), np.arange(-200, 200)
    for block in np.split(tone(np.arange(5000)), 10):
        buffer.append(np.stack([block, -block]))
    shifts = 4500.3 + np.outer([1e-3, -2e-3], buffer.middles(offsets))
    expected = tone(offsets + 4500.3 + np.outer([1e-3, -2e-3], offsets)) * [[1], [-1]]
    assert np.abs(buffer.shifted(offsets, shifts) - expected).max() < 0.04


def test_what_is_not_held_reads_as_zeros():
    buffer = Buffer(1, 4)
    buffer.append(np.ones((1, 3)))
    assert buffer.read(-2, 5).tolist() == [[0, 0, 1, 1, 1, 0, 0]]
