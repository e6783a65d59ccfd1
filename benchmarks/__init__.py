"""Benchmarks against peers. Run them with `make bench`, or `python -m benchmarks SUITE...`."""
