import numpy as np
import pytest
from scipy.ndimage import convolve1d

from tdoanet.localize.cells import moving_sum


@pytest.mark.parametrize("axis", [0, -2, -1])
@pytest.mark.parametrize("reach", [0, 1, 2, 5, 6, 13, 16, 70])
def test_a_moving_sum_equals_a_convolution_with_a_box(reach, axis):
    values = np.random.default_rng(reach).integers(0, 9, (3, 40, 17)).astype(np.float32)
    expected = convolve1d(values, np.ones(2 * reach + 1), axis, mode="constant")
    np.testing.assert_array_equal(moving_sum(values, reach, axis), expected)
