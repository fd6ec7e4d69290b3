"""A long mixed load on one server, under faults. Run it with `python -m benchmarks.soak`."""
