import numpy as np
import pytest

from tdoanet import pipeline

RATE = 200_000


def test_receivers_give_a_delay_and_their_difference_in_tuning(tmp_path):
    signal = np.random.default_rng(0).normal(size=(2**14, 2)) @ [1, 1j]
    late = np.roll(signal, 9) * np.exp(2j * np.pi * 700 * np.arange(len(signal)) / RATE)
    for name, samples in (("a", signal), ("b", late)):
        samples.astype(np.complex64).tofile(tmp_path / f"{name}.cf32")
    (row,) = pipeline.delays(tmp_path, rate=RATE).to_dicts()
    assert (row["first"], row["delay"] * RATE) == ("a", pytest.approx(-9, abs=0.05))
    assert row["frequency_offset"] == pytest.approx(-700, abs=2)
