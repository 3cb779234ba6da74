"""Commands on real processes and a real Dask cluster, some of which are killed."""

import os
import subprocess
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tdoanet import pipeline
from tdoanet.cli.main import main
from tdoanet.pipeline.journal import Journal

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")

RATE, SECONDS = 8000, 40
DELAYS = ["delays", "three.wav", "--window", "0.05", "--method", "phat"]
# Dask finds its own address from the route to a public one. These tests keep to loopback.
DASK = """
import distributed.utils, dask.cli
distributed.utils._get_ip = lambda *_, **__: "127.0.0.1"
dask.cli.run_cli()
"""
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# A script with no guard on __main__, which stands still after five tasks until it is killed.
STALLING = """
import sys, time
from tdoanet.cli.main import main
from tdoanet.pipeline.journal import Journal
add = Journal.add
def stall(journal, rows):
    add(journal, rows)
    if journal.count == 5:
        print("stalled", flush=True)
        time.sleep(600)
Journal.add = stall
main(sys.argv[1:])
"""


@pytest.fixture
def unbroken(tmp_path, monkeypatch):
    """What one process writes for a recording whose third channel is 7 samples late."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    sound = rng.normal(0, 0.1, RATE * SECONDS)
    soundfile.write("three.wav", np.c_[sound, sound, np.roll(sound, 7)] + rng.normal(0, 0.03, (len(sound), 3)), RATE)
    table = pipeline.delays("three.wav", window=0.05, method="phat", output="unbroken.csv")
    np.testing.assert_allclose(table["delay"].to_numpy().reshape(-1, 3) * RATE, [[0, -7, -7]] * 800, atol=0.2)
    return Path("unbroken.csv").read_bytes()


@pytest.fixture
def start():
    """Start Python with some arguments. What is still running afterwards is killed."""
    started = []

    def start(*arguments, **options):
        started.append(subprocess.Popen([sys.executable, *map(str, arguments)], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    for _ in range(2400):
        if value := condition():
            return value
        time.sleep(0.05)
    pytest.fail("waited two minutes in vain")


@pytest.mark.slow
def test_a_killed_run_leaves_no_worker_behind_and_resumes(unbroken, start, capsys):
    Path("script.py").write_text(STALLING)
    run = start("script.py", *DELAYS, "-o", "out.csv", "--workers", 2, stdout=subprocess.PIPE)
    assert run.stdout.readline().strip() == b"stalled"
    children = psutil.Process(run.pid).children()
    assert len(children) >= 2
    assert main([*DELAYS, "-o", "out.csv", "--resume"]) == 2
    assert "Another run is writing" in capsys.readouterr().err
    run.kill()
    wait_until(lambda: all(map(has_ended, children)))
    assert 0 < Path("out.csv").stat().st_size < len(unbroken)

    assert main([*DELAYS, "-o", "out.csv", "--resume", "--max-delay", "0.01"]) == 2
    assert "--max-delay was not given and is now 0.01" in capsys.readouterr().err
    assert main([*DELAYS, "-o", "out.csv", "--resume"]) == 0
    assert "after 5 finished" in capsys.readouterr().err
    assert Path("out.csv").read_bytes() == unbroken
    assert sorted(path.name for path in Path().glob("*out*")) == ["out.csv"]


@pytest.mark.slow
def test_a_cluster_gives_the_same_rows_though_a_worker_is_killed(unbroken, start, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(distributed.utils, "_get_ip", lambda *_, **__: "127.0.0.1")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    cluster = [*LOOPBACK, "--scheduler-file", tmp_path / "scheduler.json"]
    scheduler = start("-c", DASK, "scheduler", "--port", 0, *cluster, cwd=elsewhere)
    workers = [
        start("-c", DASK, "worker", "--no-nanny", "--nthreads", 1, "--name", name, *cluster, cwd=elsewhere)
        for name in range(2)
    ]
    add, calls = Journal.add, count()
    with distributed.Client(scheduler_file=tmp_path / "scheduler.json", set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        address, pids = client.scheduler.address, client.run(os.getpid)
        killed = []

        def add_and_kill(journal, rows):
            add(journal, rows)
            if not killed and (holders := [name for name, keys in client.has_what().items() if len(keys) > 2]):
                killed.append(psutil.Process(pids[holders[0]]))  # it has the work, and rows that are not yet written
                killed[0].kill()
            if next(calls) == last_call:
                scheduler.kill()

        monkeypatch.setattr(Journal, "add", add_and_kill)
        last_call = None
        assert main([*DELAYS, "-o", "out.csv", "--scheduler", address]) == 0
        assert Path("out.csv").read_bytes() == unbroken
        assert sum(worker.poll() is None for worker in workers) == len(client.nthreads()) == 1

        pipeline.simulate("scene")
        locate = partial(pipeline.locate, "scene", sensors="scene/sensors.csv", detect=True, method="phat")
        assert len(calls_found := locate(scheduler=address)) > 0
        assert calls_found.equals(locate())

    monkeypatch.setattr("tdoanet.pipeline.pools.CONNECT_SECONDS", 1)
    last_call = next(calls) + 3
    assert main([*DELAYS, "-o", "again.csv", "--scheduler", address]) == 2
    assert "Lost the scheduler" in capsys.readouterr().err
    assert main([*DELAYS, "-o", "again.csv", "--scheduler", address, "--resume"]) == 2
    assert "Cannot reach a Dask scheduler" in capsys.readouterr().err
    assert main([*DELAYS, "-o", "again.csv", "--resume"]) == 0
    assert Path("again.csv").read_bytes() == unbroken
