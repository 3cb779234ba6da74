"""The runner, on tasks that take no time. The commands' own runs are in test_long_runs.py."""

import logging
import os
import random
import sys
import threading
from itertools import count, islice
from pathlib import Path

import polars as pl
import pytest
import torch

from tdoanet.networks.contract import import_networks
from tdoanet.pipeline import pools, runner
from tdoanet.pipeline.output import Output
from tdoanet.pipeline.runner import Runner

TASKS = 12


def squares(stop_at=None, calls=None):
    def work(task):
        if task == stop_at:
            raise KeyboardInterrupt
        if calls is not None:
            calls.append(task)
        return pl.DataFrame({"task": task, "square": task**2, "note": "=a\nb"}).sample(task % 3, with_replacement=True)

    return work


def run(work, output=None, inputs=(), options=None, **flags):
    out = Output.of(output)
    job = Runner(out, **flags).run(
        work, range(TASKS), total=TASKS, unit="task", size=lambda _: 1, inputs=inputs, options=options or {}
    )
    with job as results, out.open(keep_partial=True) as write:
        for _, rows in results:
            write(rows)
    return out.table


def interrupt(stop_at, *arguments, **flags):
    with pytest.raises(KeyboardInterrupt):
        run(squares(stop_at), *arguments, **flags)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(pools, "usable_cores", lambda: 2)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def where(task):
    return pl.DataFrame({"task": task, "process": os.getpid(), "threads": torch.get_num_threads()})


@pytest.mark.usefixtures("two_threads")
def test_a_short_run_starts_no_process_and_leaves_the_host_as_it_was():
    assert run(where).select("process", "threads").unique().rows() == [(os.getpid(), 2)]
    assert run(where, workers="auto").rows() == [(task, os.getpid(), 1) for task in range(TASKS)]
    counts = [torch.get_num_threads()]
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert counts == [2, 2]


@pytest.mark.usefixtures("two_threads")
def test_a_long_run_moves_to_processes_whose_warnings_come_home_once(monkeypatch, caplog):
    monkeypatch.setattr(pools, "TRIAL_SECONDS", 0)
    parent, drawn = os.getpid(), count()
    Path("own_network.py").write_text("class Network: pass")
    monkeypatch.setitem(sys.modules, "own_network", None)
    del sys.modules["own_network"]
    import_networks(["own_network"])
    network = sys.modules["own_network"].Network()

    def work(task):
        assert type(network).__module__ == "own_network"
        if os.getpid() == parent:
            threading.Event().wait(0.05)
        else:
            logging.getLogger("tdoanet.io").warning("damaged")
        if task < 0:
            os._exit(1)
        return pl.DataFrame({"task": task, "away": os.getpid() != parent})

    away = []
    tasks = (-1 if sum(away) > 20 else next(drawn) for _ in count())
    job = Runner(Output.of(None), "auto").run(
        work, tasks, total=1e9, unit="task", size=lambda _: 1, inputs=[], options={}
    )

    def read():
        with job as results:
            for index, (task, rows) in enumerate(islice(results, 10_000)):
                assert index == task == rows["task"].item()
                away.append(rows["away"].item())

    with pytest.raises(OSError, match="worker was killed"):
        read()
    assert not away[0]
    assert away[-1]
    assert caplog.messages == ["damaged"]


@pytest.mark.usefixtures("two_threads")
def test_tasks_are_drawn_only_a_little_ahead_of_the_rows():
    drawn = count()
    job = Runner(Output.of(None), "auto").run(
        squares(), drawn, total=1e9, unit="task", size=lambda _: 1, inputs=[], options={}
    )
    with job as results:
        assert len(list(islice(results, 50))) == 50
    assert next(drawn) <= 50 + 2 * runner.TASKS_AHEAD


@pytest.mark.parametrize("seed", range(12))
def test_any_series_of_interruptions_and_torn_writes_gives_the_unbroken_file(seed):
    rng = random.Random(seed)
    run(squares(), "whole.csv")
    if seed % 2:
        Path("out.csv").write_text("an earlier result")
    for attempt, stop in enumerate(sorted(rng.sample(range(2, TASKS), 3))):
        interrupt(stop, "out.csv", resume=attempt > 0)
        journal = Path("out.csv.resume/rows")
        journal.write_bytes(journal.read_bytes()[: -rng.randrange(1, 300)] + bytes(rng.choice([0, 400])))
        if seed % 2:
            assert Path("out.csv").read_text() == "an earlier result"
    calls = []
    table = run(squares(calls=calls), "out.csv", resume=True)
    assert calls == list(range(stop - 1, TASKS))
    assert table.equals(run(squares()))
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["out.csv", "whole.csv"]


def test_resume_names_what_changed_and_touches_nothing():
    table, audio, other = Path("sensors.csv"), Path("a.wav"), Path("b.wav")
    table.write_text("x=1")
    audio.write_bytes(bytes(2**20 + 1))
    other.touch()
    model = torch.nn.Linear(2, 2)
    inputs, options = [table, audio, None, "phat"], {"max_delay": 1, "method": model}
    interrupt(5, "out.csv", inputs, options)
    rows = Path("out.csv").read_bytes()

    def refusal(inputs=inputs, **changed):
        with pytest.raises(ValueError, match=r"Cannot resume out\.csv") as error:
            run(squares(), "out.csv", inputs, options | changed, resume=True)
        assert Path("out.csv").read_bytes() == rows
        return str(error.value)

    assert "--max-delay was 1 and is now 2" in refusal(max_delay=2)
    assert "--height was not given and is now 0" in refusal(height=0)
    assert "--method was Linear" in refusal(method=torch.nn.Linear(2, 2))
    assert "a.wav is gone, b.wav is new" in refusal([table, other])
    table.write_text("x=2")
    assert "sensors.csv has changed" in refusal()
    table.write_text("x=1")
    written = audio.stat().st_mtime_ns
    os.utime(audio, ns=(0, 0))
    assert "a.wav has changed" in refusal()
    os.utime(audio, ns=(written, written))
    assert run(squares(), "out.csv", [table.absolute(), audio], options, resume=True).equals(run(squares()))


def test_forgetting_resume_loses_no_finished_task(caplog):
    interrupt(8, "out.csv")
    interrupt(2, "out.csv")
    assert "--resume would go on" in caplog.text
    run(squares(calls=(calls := [])), "out.csv", resume=True)
    assert calls == [8, 9, 10, 11]


def test_resume_starts_a_new_file_but_leaves_a_finished_one():
    assert run(squares(), "out.csv", resume=True).equals(run(squares()))
    with pytest.raises(ValueError, match="nothing to resume"):
        run(squares(), "out.csv", resume=True)


def test_two_runs_cannot_share_an_output():
    with pytest.raises(ValueError, match="Another run is writing"):
        run(lambda _: run(squares(), "out.csv"), "out.csv")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"workers": 0}, "--workers must be"),
        ({"workers": 10**6}, "--workers must be"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
        ({"scheduler": ""}, "is empty"),
        ({"scheduler": "tcp://127.0.0.1:1"}, r"\[dask\]"),
        ({"resume": True}, "give -o FILE"),
    ],
)
def test_mistaken_flags_are_refused_before_any_work(flags, message, monkeypatch):
    monkeypatch.setattr(runner, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match=message):
        Runner(Output.of("-"), **flags)
