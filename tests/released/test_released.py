"""A program written against a release keeps working.

Each folder here is a frozen copy of one release's interface, named by its commit. Never edit one: when a test
of this file fails, the package has broken its users. A `Report`'s printed summary is not part of the promise.
"""

import importlib
import inspect
import json
import runpy
from functools import reduce
from pathlib import Path

import pytest

import liger
from support import manual, models, released

FIRST = Path(__file__).parent / "2c0713f"
each_release = pytest.mark.parametrize(
    "release", sorted(path.parent for path in FIRST.parent.glob("*/api.txt")), ids=lambda path: path.name
)


def lines(release, prefix):
    """Those of its `api.txt` that start with `prefix`, without it."""
    found = (release / "api.txt").read_text(encoding="utf-8").splitlines()
    return [line.removeprefix(prefix) for line in found if line.startswith(prefix)]


def signatures(release):
    parts = (line.partition("(") for line in lines(release, "liger."))
    return {path: released.parse(f"({rest}") for path, _, rest in parts}


def find(path):
    return reduce(getattr, path.split("."), liger)


@each_release
def test_a_signature_only_gains_optional_arguments(release):
    frozen = signatures(release)
    assert len(frozen) > 150
    assert [
        f"{path}: {reason}"
        for path, signature in frozen.items()
        for reason in released.breaks(signature, inspect.signature(find(path)))
    ] == []


@pytest.mark.parametrize(
    ("today", "compatible"),
    [
        ("(x, eps=1, dim=0, *, mode='a', new=None, **more)", True),
        ("(x=None, eps=1, mode='a')", True),
        ("(x, dim=0, eps=1, *, mode='a')", False),
        ("(x, *, eps=1, mode='a')", False),
        ("(input, eps=1, *, mode='a')", False),
        ("(x, eps=2, *, mode='a')", False),
        ("(x, eps, *, mode='a')", False),
        ("(x, eps=1, **mode)", False),
        ("(x, eps=1, *, mode='a', new)", False),
    ],
)
def test_a_broken_signature_is_noticed(today, compatible):
    reasons = list(released.breaks(released.parse("(x, eps=1, *, mode='a')"), released.parse(today)))
    assert (not reasons) == compatible


@each_release
def test_each_name_is_still_exported_by_its_module(release):
    for path in signatures(release):
        owner, _, name = f"liger.{path}".rpartition(".")
        if name not in ("forward", "from_config", "from_pretrained"):
            assert name in importlib.import_module(owner).__all__, path
    assert set(lines(release, "layer name ")) <= liger.kernel_mapping().keys()


@each_release
def test_a_named_tuple_keeps_exactly_its_fields(release):
    """Programs unpack them, so even an optional field would break those."""
    frozen = signatures(release)
    for path in ("functional.TokenStats", "nn.ISCorrection"):
        assert issubclass(find(path), tuple)
        assert find(path)._fields == tuple(frozen[path].parameters)


@each_release
def test_a_report_keeps_its_fields(release):
    report = liger.apply(models.small("llama"), rope=False)
    assert isinstance(report, liger.Report)
    assert isinstance(report.backend, str)
    (entry,) = lines(release, "an entry of a Report")
    assert {each._fields for each in report.swapped + report.left} == {
        tuple(released.parse(entry).parameters)
    }
    assert ("rms_norm", "model.norm", "LlamaRMSNorm", None) in report.swapped
    assert ("rope", "model.layers.0.self_attn", "LlamaAttention") in [each[:3] for each in report.left]
    assert all(each.reason is None for each in report.swapped)
    assert all(isinstance(each.reason, str) for each in report.left)


@each_release
def test_results_keep_their_fields_order_and_values(release, reference_device):
    frozen = json.loads((release / "results.json").read_text(encoding="utf-8"))
    today = runpy.run_path(release / "program.py")["results"]()
    assert frozen.keys() == today.keys()
    for name, result in today.items():
        try:
            released.assert_kept(frozen[name], released.plain(result))
        except Exception as error:
            error.add_note(f"in the result of {name}")
            raise


def test_each_model_type_keeps_its_entry_point():
    """The first release's manual promises these names, and no `__all__` lists them."""
    from transformers import CONFIG_MAPPING

    for model_type in CONFIG_MAPPING:
        assert callable(getattr(liger, f"apply_liger_kernel_to_{model_type.replace('-', '_')}"))
    _, *switches = signatures(FIRST)["apply"].parameters.values()
    options = {**{switch.name: switch.default for switch in switches}, "rope": False}
    report = liger.apply_liger_kernel_to_mistral(model=models.small("mistral"), **options)
    swapped = {entry.op for entry in report.swapped}
    assert {"rms_norm", "swiglu", "fused_linear_cross_entropy"} <= swapped
    assert "rope" not in swapped


@pytest.mark.first
@each_release
def test_the_manuals_examples_run_and_give_the_stock_loss(release, built, tmp_path):
    manual.run_as_a_user(sorted((release / "manual").iterdir()), built, tmp_path)
