"""Side-by-side timings of tdoanet and its peers: ``python -m benchmarks``."""
