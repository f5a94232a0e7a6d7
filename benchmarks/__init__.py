"""Benchmarks. Each checks its results, then times them beside the ceiling and the peers."""
