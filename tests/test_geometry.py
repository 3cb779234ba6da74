import pytest
import torch

from tdoanet.geometry import LONG_TERM, dot


@pytest.mark.parametrize("batch", [3, LONG_TERM])
@pytest.mark.parametrize(("axis", "other"), [(0, (4, 5)), (1, (5,)), (-2, (5,)), (1, (1, 5))])
def test_dot_products_and_their_gradients_are_the_same_for_short_and_long_batches(batch, axis, other):
    generator = torch.Generator().manual_seed(0)
    factors = [torch.randn(*shape, batch, generator=generator, requires_grad=True) for shape in ((4, 5), other)]
    found, expected = dot(*factors, axis), torch.mul(*factors).sum(axis)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(total.sin().sum(), factors) for total in (found, expected)))
