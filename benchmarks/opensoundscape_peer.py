"""OpenSoundscape's way from a folder of BirdNET's tables to positions. It needs an environment of its own.

    python opensoundscape_peer.py FOLDER SPEED RADIUS BANDS.json RESULT.csv

It prints the seconds that this took after the imports.
"""

import json
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from opensoundscape.localization import SynchronizedRecorderArray

START = datetime(2024, 5, 1, tzinfo=UTC)  # Given a date, it does not look for one in the files.
CLIP = ["file", "start_time", "end_time", "start_timestamp"]


def localize(folder: Path, speed: float, radius: float, bands: dict[str, list[float]]) -> pd.DataFrame:
    """A row for each estimate: there is one for each detection, with its recorder as the reference."""
    sensors, files = pd.read_csv(folder / "sensors.csv"), sorted((folder / "audio").glob("*.wav"))
    places = sensors.iloc[:, 1:3].set_axis([str(file) for file in files]).set_axis(["x", "y"], axis=1)
    tables = [pd.read_csv(next((folder / "detections").glob(f"{file.stem}*"))).assign(file=str(file)) for file in files]
    rows = pd.concat(tables).rename(columns={"Start (s)": "start_time", "End (s)": "end_time"})
    rows["start_timestamp"] = [START + timedelta(seconds=start) for start in rows["start_time"]]
    index = [rows[key].to_numpy() for key in CLIP]
    detections = pd.crosstab(index, rows["Common name"].to_numpy(), rownames=CLIP).clip(0, 1)
    array = SynchronizedRecorderArray(places, speed_of_sound=speed)
    found = array.localize_detections(detections, radius, bandpass_ranges=bands)
    return pd.DataFrame(
        [
            (one.class_name, one.receiver_start_time_offsets[0], *one.location_estimate, one.residual_rms)
            for one in found
        ],
        columns=np.array(["label", "start", "x", "y", "residual"]),
    )


if __name__ == "__main__":
    folder, speed, radius, bands, result = sys.argv[1:]
    began = time.process_time()
    localize(Path(folder), float(speed), float(radius), json.loads(bands)).to_csv(result, index=False)
    print(time.process_time() - began)
