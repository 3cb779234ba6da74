"""Users' files: sensor, arrival and event tables, and recordings."""

from tdoanet.io.arrivals import Arrivals, read_arrivals
from tdoanet.io.audio import AudioFile, audio_files, read_audio
from tdoanet.io.events import Events, read_events
from tdoanet.io.exports import columns
from tdoanet.io.frames import Frame
from tdoanet.io.logs import read_weather
from tdoanet.io.opening import is_recording, read_recordings
from tdoanet.io.recordings import Recordings
from tdoanet.io.sensors import Sensors, read_sensors
from tdoanet.io.tables import Table, read_table

__all__ = [
    "Arrivals",
    "AudioFile",
    "Events",
    "Frame",
    "Recordings",
    "Sensors",
    "Table",
    "audio_files",
    "columns",
    "is_recording",
    "read_arrivals",
    "read_audio",
    "read_events",
    "read_recordings",
    "read_sensors",
    "read_table",
    "read_weather",
]
