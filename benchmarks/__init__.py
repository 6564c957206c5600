"""Benchmarks, on loopback only. Run them with `make bench`."""
