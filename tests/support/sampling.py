"""The part of a slow test's cases that runs without a GPU."""

import zlib
from collections import defaultdict

import pytest


def cases(named, long):
    """A dictionary's values as parameters, of which those named in `long` get that mark."""
    return [
        pytest.param(v, id=name, marks=pytest.mark.long if name in long else ()) for name, v in named.items()
    ]


def _is_slow(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    interpreted = params.get("device") == "triton" or "triton_device" in item.fixturenames
    return params and (interpreted or item.get_closest_marker("sampled"))


def left_out(items):
    """All but a fixed sixth of each test's cases, which has every value of every parameter but `op`."""
    tests = defaultdict(list)
    for item in filter(_is_slow, items):
        if not item.get_closest_marker("every_case"):
            tests[item.function].append(item)
    for group in tests.values():
        seen, spare = set(), []
        for item in sorted(group, key=lambda item: zlib.crc32(item.nodeid.encode())):
            values = {(name, id(value)) for name, value in item.callspec.params.items() if name != "op"}
            if values <= seen:
                spare.append(item)
            seen |= values
        marker = group[0].get_closest_marker("sampled")
        one_in = marker.kwargs.get("one_in", 6) if marker else 6
        yield from spare[: len(group) * (one_in - 1) // one_in]
