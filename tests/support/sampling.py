"""Chooses the sample of a slow test's cases that runs without a GPU, where kernels are interpreted."""

import zlib
from collections import defaultdict

import pytest


def cases(named, long):
    """A dictionary's values as parameters, of which those named in `long` get that mark."""
    return [
        pytest.param(v, id=name, marks=pytest.mark.long if name in long else ()) for name, v in named.items()
    ]


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_interpreted(item):
    return _params(item).get("device") == "triton" or "triton_device" in item.fixturenames


def _options(item):
    marker = item.get_closest_marker("sampled")
    return {"one_in": 6, "each_op": True, **(marker.kwargs if marker else {})}


def _covered(item):
    """The parameter values that the case covers. An op needs covering only where it runs on Triton."""
    with_op = _is_interpreted(item) and _options(item)["each_op"]
    return {(name, id(value)) for name, value in _params(item).items() if name != "op" or with_op}


def left_out(items):
    """The cases to deselect. Each test keeps every value of every parameter, and one case in `one_in`."""
    tests = defaultdict(list)
    for item in items:
        slow = _params(item) and (_is_interpreted(item) or item.get_closest_marker("sampled"))
        if slow and not item.get_closest_marker("every_case") and not item.get_closest_marker("long"):
            tests[item.function].append(item)
    for group in tests.values():
        spare = sorted(group, key=lambda item: zlib.crc32(item.nodeid.encode()))
        covers = {item: _covered(item) for item in group}
        missing = set().union(*covers.values())
        while missing:
            best = max(spare, key=lambda item: len(covers[item] & missing))
            spare.remove(best)
            missing -= covers[best]
        one_in = _options(group[0])["one_in"]
        yield from spare[: len(group) * (one_in - 1) // one_in]
