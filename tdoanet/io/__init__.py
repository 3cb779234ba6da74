"""Users' files: sensor, arrival and event tables, and recordings."""

from tdoanet.io.audio import AudioFile, audio_files, read_audio
from tdoanet.io.tables import Table, read_table

__all__ = ["AudioFile", "Table", "audio_files", "read_audio", "read_table"]
