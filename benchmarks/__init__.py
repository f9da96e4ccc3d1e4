"""Benchmarks. Each is one command that prints a table."""
