import pytest
import torch

from tdoanet.training import ChirpDataModule, StreamDataModule
from tdoanet.training.stream import BatchStream


class Indices(StreamDataModule):
    def generate(self, split, indices):
        return (indices,)


def drain(stream):
    return torch.cat([batch[0] for batch in stream])


def test_the_default_is_the_papers_set():
    stream = ChirpDataModule().train_dataloader()
    signals, delays = next(iter(stream))
    assert (len(stream), signals.shape, delays.shape) == (4000, (100, 2, 704), (100,))


def test_each_epoch_holds_the_same_samples_in_a_new_order():
    data = Indices(7, 100, 10, 10)
    first, second = (drain(data.train_dataloader()) for _ in range(2))
    assert first.sort().values.tolist() == second.sort().values.tolist() == list(range(100))
    assert not torch.equal(first, second)
    assert len(data.train_dataloader()) == len(list(data.train_dataloader()))


def test_fresh_epochs_share_no_sample():
    data = Indices(7, 100, 10, 10, fresh=True)
    assert len(torch.cat([drain(data.train_dataloader()) for _ in range(3)]).unique()) == 300


@pytest.mark.parametrize("options", [{"batch_size": 7}, {"batch_size": 16, "num_workers": 2}])
def test_batch_size_and_workers_change_no_sample(options):
    expected = drain(ChirpDataModule(batch_size=100, samples=500).train_dataloader())
    assert torch.equal(drain(ChirpDataModule(samples=500, **options).train_dataloader()), expected)


def test_ranks_take_equal_shares_with_no_sample_twice():
    shares = [drain(BatchStream(Indices(1000, 70_001, 10, 10), "train", rank, 2)) for rank in range(2)]
    assert [len(share) for share in shares] == [35_000, 35_000]
    assert len(torch.cat(shares).unique()) == 70_000


def test_a_set_too_large_for_any_memory_streams():
    signals, _ = next(iter(ChirpDataModule(samples=10**13).train_dataloader()))
    assert signals.shape == (100, 2, 704)


@pytest.mark.parametrize("setting", [{"dataset": 9}, {"batch_size": 0}, {"samples": -1}])
def test_impossible_settings_are_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ChirpDataModule(**setting)
