"""The package is a guest in its user's process."""

import subprocess
import sys

SCRIPT = """
import gc, os, pickle, random, sys
import numpy as np, torch
torch.set_default_dtype(torch.float64)
torch.set_num_threads(2)

def state():
    seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), np.geterr(), gc.isenabled(), gc.get_freeze_count()
    return torch.get_num_threads(), os.fstat(2).st_ino, sys.stderr, sys.stdout, seeds, modes

before = state()
import tdoanet
truth = tdoanet.pipeline.simulate("scene")
rows = tdoanet.pipeline.locate("scene", sensors="scene/sensors.csv", detect=True)
assert np.abs(rows["x"].to_numpy() - truth["x"].to_numpy()).max() < 0.2
recordings = tdoanet.io.read_recordings("scene", "scene/sensors.csv")
signals, rate = recordings.read(0.5, 1.5), recordings.sample_rate
delays = tdoanet.estimate_delays(signals[:4], rate, max_delay=0.2, response=True)
for result in (
    recordings,
    delays,
    tdoanet.estimate_delays(signals[:2], rate, method="neural", max_delay=0.1),
    tdoanet.solve(recordings.positions[:4, :2], speed=340, delays=delays),
    tdoanet.locate(signals, rate, recordings.positions, speed=340, sources=2, method="onset"),
):
    assert type(pickle.loads(pickle.dumps(result))) is type(result)
assert state() == before
"""


def test_calls_work_in_double_precision_leave_the_process_alone_and_give_results_that_pickle(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
