"""The part of a large parametrised test that runs in Triton's interpreter, which is slow."""

import zlib
from collections import defaultdict


def _interpreted(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("device") == "triton" or (params and "triton_device" in item.fixturenames)


def left_out(items):
    """All but a fixed third of each test's cases, which has every value of every parameter but `op`."""
    tests = defaultdict(list)
    for item in filter(_interpreted, items):
        if not item.get_closest_marker("every_case"):
            tests[item.function].append(item)
    for cases in tests.values():
        seen, spare = set(), []
        for item in sorted(cases, key=lambda item: zlib.crc32(item.nodeid.encode())):
            values = {(name, id(value)) for name, value in item.callspec.params.items() if name != "op"}
            if values <= seen:
                spare.append(item)
            seen |= values
        yield from spare[: len(cases) * 2 // 3]
