import os
from pathlib import Path

import pytest
import torch

# The suite runs in parallel processes, which only slow each other down with threads of their own.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def data():
    """The folder of public recordings and arrival tables."""
    if not os.environ.get("TDOANET_DATA"):
        pytest.skip("set TDOANET_DATA to the folder of public data")
    return Path(os.environ["TDOANET_DATA"])


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
)
def device(request):
    return torch.device(request.param)


@pytest.fixture
def assert_honest():
    """Horizontal 95% ellipses must hold `least` of the errors, and be at most `widest` times as wide as those need."""

    def check(errors, covariance, least=0.92, widest=1.3):
        errors, covariance = errors[..., :2].double(), covariance[..., :2, :2]
        squares = (errors * torch.linalg.solve_ex(covariance, errors).result).sum(-1).nan_to_num(torch.inf)
        assert (squares < 5.991).double().mean() > least  # the 95% point of χ²(2), whose median is 1.386
        assert (1.386 / squares.median()).sqrt() < widest

    return check
