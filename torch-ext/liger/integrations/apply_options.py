"""The keyword arguments of `liger.apply`, validated and with their defaults resolved."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

from ..core import checks

SWITCHED_OFF = "switched off"


class ApplyOptions(NamedTuple):
    enabled: dict[str, bool]  # the plain on/off switches, by name
    head_options: dict[str, Any]  # the keywords that go to `linear_cross_entropy`
    unpad: bool | None  # None: off for a model; for a trainer, decided in each call
    cuda_graphs: bool | None  # likewise
    any_loss: bool
    activation_bytes: float | str | None
    fp8: bool | str
    why_head_is_off: str = SWITCHED_OFF  # for the report: a trainer can rule the fused head out


def _check_activation_bytes(value: object) -> None:
    is_size = isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= math.inf
    if not (is_size or value is None or (isinstance(value, str) and value == "auto")):
        raise ValueError(f'activation_bytes is {value!r}, expected a number of bytes, "auto" or None')


def parse_options(keywords: dict[str, Any], for_trainer: bool) -> ApplyOptions:
    """`keywords` has every keyword argument of `apply`. Raises at the first bad one."""
    enabled = dict(keywords)
    head_options = {name: enabled.pop(name) for name in ("scratch_bytes", "skip_ignored")}
    optional = {name: enabled.pop(name) for name in ("unpad", "any_loss", "cuda_graphs")}
    activation_bytes, fp8 = enabled.pop("activation_bytes"), enabled.pop("fp8")

    for name, value in enabled.items():
        checks.one_of(name, value, (True, False))
    if head_options["scratch_bytes"] is not None:
        checks.number("scratch_bytes", head_options["scratch_bytes"], 1)
    for name, value in {"skip_ignored": head_options["skip_ignored"], **optional}.items():
        checks.one_of(name, value, (None, True, False))
    checks.one_of("fp8", fp8, (True, False, "force"))
    if fp8 and not enabled["fusions"]:
        raise ValueError(f"fp8 is {fp8!r} but fusions is False: only planned layers run in FP8")
    _check_activation_bytes(activation_bytes)

    unpad, any_loss, cuda_graphs = (None if value is None else bool(value) for value in optional.values())
    any_loss = for_trainer if any_loss is None else any_loss
    return ApplyOptions(enabled, head_options, unpad, cuda_graphs, any_loss, activation_bytes, fp8)
