"""A pytest plugin that keeps the smallest cases of each test, for suites that were sized for a GPU.

With this folder on PYTHONPATH: `pytest -p smallest_tests --smallest 1 --kg-emulate`.
"""

import math
import random
from collections import defaultdict


def pytest_addoption(parser):
    parser.addoption("--smallest", type=int, default=1, help="shapes to keep of each test")
    parser.addoption("--choices", type=int, default=1, help="cases to keep of each shape")


def size_of(value):
    if isinstance(value, tuple | list):
        return math.prod(map(size_of, value))
    return value if type(value) is int and value > 0 else 1


def pytest_collection_modifyitems(config, items):
    by_test = defaultdict(lambda: defaultdict(list))
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        sizes = [value for name, value in params.items() if name != "seed"]
        by_test[item.nodeid.partition("[")[0]][size_of(sizes)].append(item)
    rng, choices = random.Random(0), config.getoption("choices")
    items[:] = [
        item
        for shapes in by_test.values()
        for _, alike in sorted(shapes.items())[: config.getoption("smallest")]
        for item in rng.sample(alike, min(choices, len(alike)))
    ]
