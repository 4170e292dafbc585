"""The plugin against the best hand-written recipes. Run `python -m benchmarks --help`."""
