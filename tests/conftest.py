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
