"""The thread pool, with more threads than cores."""

import numpy as np

from inferry import _native


def test_every_task_runs_once_whoever_is_awake():
    rng, pool = np.random.default_rng(0), _native.Pool(24)
    for _ in range(3000):
        if rng.random() < 0.1:
            pool.active = int(rng.integers(1, 25))
        tasks = int(rng.choice([0, 1, 2, 5, 23, 25, 400]))
        one = _native.spin("portable", pool, False, 1, 3)
        assert _native.spin("portable", pool, False, tasks, 3) == tasks * one
