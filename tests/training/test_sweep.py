import polars as pl
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tdoanet
from tdoanet.evaluation.delays_methods import sweep_picks
from tdoanet.training.config import build_parser, parse

SWEEP = "--sweep.datasets [2,8] --sweep.learning_rates [0.003,0.03,0.2,1e9]"


def weights(path):
    return tdoanet.load(path).state_dict()


def test_the_shipped_sweep_is_the_papers():
    sweep = parse(build_parser(), ["--config", "sweep"]).sweep
    assert list(sweep.datasets) == [1, 2, 3, 4, 5, 6, 7, 8]
    assert list(sweep.learning_rates) == pytest.approx([0.001 * 500 ** (step / 18) for step in range(19)], rel=5e-3)


@pytest.mark.parametrize("inputs", ["concatenation", "dct"])
def test_stacked_nets_equal_separate_runs_even_beside_one_that_diverges(train, inputs):
    # The last batch is short, and every term is strong enough to show.
    flags = f"--network.inputs {inputs} --network.sparsity 0.01 --network.l2 0.02 --optimizer.weight_decay 0.01"
    flags += " --data.samples 450 --trainer.max_epochs 2"
    sweep = train(f"{flags} {SWEEP}")
    for dataset, rate in ((2, 0.003), (8, 0.2)):
        alone = train(f"{flags} --data.dataset {dataset} --optimizer.learning_rate {rate}")
        stacked = weights(sweep / "nets" / f"set{dataset}-lr{rate}.ckpt")
        torch.testing.assert_close(stacked, weights(alone / "last.ckpt"), atol=2e-6, rtol=1e-4)


def test_a_sweep_logs_every_net_and_picks_among_those_that_live(train, tmp_path):
    folder = train(f"{SWEEP} --trainer.logger true --data.samples 6000")
    table = pl.read_csv(folder / "sweep.csv")
    assert table.filter(pl.col("checkpoint").is_null())["learning_rate"].to_list() == [1e9, 1e9]
    data = tdoanet.training.ChirpDataModule(dataset=8, validation_samples=100)
    (batch,) = data.val_dataloader()
    errors = {path: tdoanet.load(path).assess(batch).errors.float() for path in folder.glob("nets/set8-*")}
    by_mean, by_std = (sorted(errors, key=lambda path, by=by: by(errors[path])) for by in (torch.mean, torch.std))
    assert sweep_picks(folder)[8] == {"MLPA": by_mean[0], "MLPB": by_mean[-1], "MLPC": by_std[0], "MLPD": by_std[-1]}
    runs = [run for run in (tmp_path / "runs" / folder.name).iterdir() if run.is_dir()]
    assert len(runs) == 8
    for run in runs:
        assert {"loss/squared_error", "validation/error_mean"} <= set(
            EventAccumulator(str(run)).Reload().Tags()["scalars"]
        )
    torch.testing.assert_close(weights(folder / "best.ckpt"), weights(by_mean[0]))


def test_a_sweep_resumes_to_the_same_weights(train):
    unbroken, stopped = train(f"{SWEEP} --trainer.max_epochs 2"), train(SWEEP)
    train(f"--resume {stopped} --trainer.max_epochs 2", small=False)
    assert (stopped / "sweep.csv").read_text() == (unbroken / "sweep.csv").read_text()
    torch.testing.assert_close(*(weights(run / "nets" / "set2-lr0.03.ckpt") for run in (stopped, unbroken)))


def test_a_sweep_in_which_every_net_diverges_says_so(train):
    with pytest.raises(ValueError, match="Every net on set 8 diverged"):
        train("--sweep.datasets [8] --sweep.learning_rates [1e9]")
