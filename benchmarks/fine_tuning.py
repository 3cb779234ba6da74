"""What fine-tuning gains in one measured room: ``python -m benchmarks.fine_tuning``, with ``TDOANET_DATA`` set.

Half of the readers, heard from eight directions, become a user's labelled recordings. The other readers, from the
other four directions, are the test.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from tdoanet import load
from tdoanet.evaluation import room_sets
from tdoanet.evaluation.rooms import answer, plain_phat

RECORDINGS = 96
TEST_ROOMS = 200


def main() -> None:
    data, random = Path(os.environ["TDOANET_DATA"]), np.random.default_rng(0)
    speech, responses = room_sets.read_sounds(data, "speech"), room_sets.read_responses(data)
    seen = [response for index, response in enumerate(responses) if index % 3]
    test = room_sets.measured_set(random, speech[1::2], responses[::3], TEST_ROOMS)
    with tempfile.TemporaryDirectory() as folder:
        rows = ["file,delay"]
        for index in range(RECORDINGS):
            clip = speech[::2][index % len(speech[::2])]
            recorded = room_sets.measured_set(random, [clip], seen, 1, samples=len(clip[1]) - room_sets.RATE)
            signals = recorded.signals[0].T
            soundfile.write(f"{folder}/{index}.wav", signals / np.abs(signals).max(), room_sets.RATE, "FLOAT")
            rows.append(f"{index}.wav,{recorded.delays[0]}")
        Path(folder, "labels.csv").write_text("\n".join(rows))
        limit = room_sets.MEASURED_LIMIT / room_sets.RATE
        flags = f"--config finetune_recordings --data.labels labels.csv --data.max_delay {limit}".split()
        done = subprocess.run(
            [sys.executable, "-m", "tdoanet", "train", *flags],
            cwd=folder,
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        )
        tuned = load(Path(folder, done.stdout.splitlines()[-1]))
    found = {"plain phat": plain_phat(test), "general": answer(test, "neural"), "fine-tuned": answer(test, tuned)}
    for name, answers in found.items():
        print(f"{name}: {100 * answers.hits.mean():.1f}% of {len(answers.hits):,} windows within 10 cm")


if __name__ == "__main__":
    main()
