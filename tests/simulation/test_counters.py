import pytest
import torch
from scipy import stats

from tdoanet.simulation.draws import normal, permute, stream_key, uniform, words


def splitmix64(state):
    while True:
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_words_are_splitmix64s_sequence(device):
    key = stream_key("any", 3)
    ours = words(key, torch.arange(4, device=device), 5).flatten().tolist()
    assert [word % 2**64 for word in ours] == [word for word, _ in zip(splitmix64(key), range(20), strict=False)]


def test_values_have_their_distributions_and_no_correlation():
    values = normal(stream_key(0), torch.arange(300), 301)
    assert stats.kstest(values.flatten(), "norm").pvalue > 0.01
    assert stats.kstest(uniform(stream_key(1), torch.arange(5000), 3).flatten(), "uniform").pvalue > 0.01
    for first, second in ((values[1:], values[:-1]), (values[:, 1:], values[:, :-1])):
        assert abs((first * second).mean()) < 4 / first.numel() ** 0.5


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_permute_gives_every_index_once(size):
    assert torch.equal(permute(5, torch.arange(size), size).sort().values, torch.arange(size))


def test_permute_mixes_and_depends_on_the_key():
    positions = torch.arange(5000)
    orders = torch.stack([positions, permute(1, positions, 5000), permute(2, positions, 5000)]).double()
    assert (torch.corrcoef(orders) - torch.eye(3)).abs().max() < 0.06
