"""Compares today's signatures and results with those that a release froze in `tests/released/`."""

import dataclasses
import inspect
import math

import torch

_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def parse(text):
    """The signature that prints as `text`, such as "(x, *, eps=1e-06)"."""
    names = {"inf": math.inf}
    exec(f"def function{text}: pass", names)
    return inspect.signature(names["function"])


def breaks(released, today):
    """Yields each way in which a call that suited the signature `released` fails or differs under `today`."""
    old, new = released.parameters, today.parameters
    for position, (name, was) in enumerate(old.items()):
        if name not in new:
            yield f"{name} is gone"
            continue
        now = new[name]
        if now.kind != was.kind and not (was.kind == was.KEYWORD_ONLY and now.kind in _KEYWORD):
            yield f"{name} is now {now.kind.description}"
        elif was.kind < was.KEYWORD_ONLY and list(new).index(name) != position:
            yield f"{name} has moved"
        if was.default is not was.empty and now.default != was.default:
            yield f"{name} no longer defaults to {was.default!r}"
    for name, now in new.items():
        if name not in old and now.default is now.empty and now.kind in (now.POSITIONAL_ONLY, *_KEYWORD):
            yield f"{name} is new and has no default"


def plain(result):
    """A result in a form that JSON can hold. Tuples are marked as such, because callers unpack them."""
    if isinstance(result, torch.Tensor):
        return {"dtype": str(result.dtype), "values": result.tolist()}
    if isinstance(result, tuple):
        return {"tuple": [plain(part) for part in result], "names": list(getattr(result, "_fields", ()))}
    if isinstance(result, dict):
        return {"keys": {key: plain(value) for key, value in result.items()}}
    if dataclasses.is_dataclass(result):
        return {"fields": {name: plain(value) for name, value in vars(result).items()}}
    assert result is None, type(result)
    return None


def assert_kept(released, today):
    """Compares two results of `plain`. A dictionary or a dataclass may gain an entry, but a tuple may not."""
    if released is None:
        assert today is None
        return
    assert released.keys() == today.keys()
    if "dtype" in released:
        assert released["dtype"] == today["dtype"]
        values = (torch.tensor(each["values"], dtype=torch.float64) for each in (today, released))
        torch.testing.assert_close(*values, rtol=1e-4, atol=1e-5)
    elif "tuple" in released:
        assert released["names"] in ([], today["names"])
        for was, now in zip(released["tuple"], today["tuple"], strict=True):
            assert_kept(was, now)
    else:
        ((kind, entries),) = released.items()
        for name, was in entries.items():
            assert_kept(was, today[kind][name])
