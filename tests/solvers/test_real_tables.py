"""The command, with the same defaults on every public table, against the best plain fit known for each."""

import numpy as np
import pytest

from benchmarks.arrival_tables import TABLES, with_tdoanet


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("aircraft", {0.5: 60.6, 0.992: 1000}),
        ("gunshot_arrivals", {0.5: 4.5, 1.0: 8.011}),
        ("indoor_chirps/set1", {0.5: 0.046, 0.9: 0.122}),
        ("indoor_chirps/set4", {0.5: 0.067, 0.9: 0.146}),
    ],
)
def test_errors_are_below_those_of_plain_and_hand_tuned_fits(data, name, limits):
    result = with_tdoanet(data / name, TABLES[name])
    assert result.ok > 0.95
    for share, limit in limits.items():
        assert np.quantile(result.errors, share) < limit
