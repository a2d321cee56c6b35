"""The part of a slow test's cases that runs without a GPU."""

import zlib
from collections import defaultdict


def _is_slow(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    interpreted = params.get("device") == "triton" or "triton_device" in item.fixturenames
    return params and (interpreted or item.get_closest_marker("sampled"))


def left_out(items):
    """All but a fixed quarter of each test's cases, which has every value of every parameter but `op`."""
    tests = defaultdict(list)
    for item in filter(_is_slow, items):
        if not item.get_closest_marker("every_case"):
            tests[item.function].append(item)
    for cases in tests.values():
        seen, spare = set(), []
        for item in sorted(cases, key=lambda item: zlib.crc32(item.nodeid.encode())):
            values = {(name, id(value)) for name, value in item.callspec.params.items() if name != "op"}
            if values <= seen:
                spare.append(item)
            seen |= values
        yield from spare[: len(cases) * 3 // 4]
