"""Benchmarks. See docs/internals/performance.md."""
