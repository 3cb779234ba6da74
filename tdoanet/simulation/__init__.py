"""Synthetic signals with known delays: chirps, sources, rooms and whole scenes."""
