"""Every op at once on drawn shapes, layouts, dtypes, masks, options and budgets.

The draws are seeded. `--long`, or a GPU, runs more seeds.
"""

import inspect

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from liger.core.dispatch import runs_kernels
from support import formulas
from support.budget import budget
from support.compare import in_float64, is_float, run, takes_gradient
from support.layouts import FORMS, expanded_rows
from support.table import OPS, PUBLIC, to

HEADS = [name for name, op in OPS.items() if "scratch_bytes" in inspect.signature(op.bare).parameters]
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
LAYOUTS = st.sampled_from([torch.clone, *(form for form in FORMS if form is not expanded_rows)])
FEW, MANY = st.lists(st.integers(1, 3), min_size=1, max_size=3), st.tuples(st.integers(1, 300))
NARROW, WIDE = st.integers(3, 80) | st.sampled_from([8, 16, 64]), st.sampled_from([127, 128, 129, 256, 520])

#: What an option may be, in whichever op takes it.
OPTIONS = {
    "eps": [1e-6, 0.1],
    "offset": [0.0, 1.0],
    "casting_mode": ["llama", "gemma", "none"],
    "num_groups": [1, 2, 3, 6],
    "dim": [-1, 0],
    "interleaved": [False, True],
    "activation": ["silu", "gelu", "gelu_tanh", "relu_squared"],
    "layout": ["halves", "interleaved"],
    "lift": [0.0, 1.0],
    "reduction": ["mean", "sum", "none"],
    "label_smoothing": [0.0, 0.0, 0.2],
    "z_loss": [0.0, 0.01],
    "logit_scale": [1.0, 0.4, -1.5],
    "softcap": [None, 3.0],
    "teacher_softcap": [None, 2.0],
    "temperature": [1.0, 0.6, 2.0],
    "beta": [0.0, 0.3, 1.0],
    "reverse": [False, True],
    "tail": [False, True],
    "skip_ignored": [False, True],
    "accum_dtype": [None, torch.float32],
    "stats": [(), ("entropy",), ("lse", "mean_logit")],
}


@st.composite
def calls(draw, names, small):
    """An op with its options, its inputs on the CPU, and the names of those that are frozen."""
    op = OPS[draw(st.sampled_from(names))]
    ours, formula = (inspect.signature(f).parameters for f in (op.bare, getattr(formulas, op.function)))
    chosen = [name for name in OPTIONS if name in ours and (name in formula or "options" in formula)]
    op = op._replace(
        options={**op.options, **{name: draw(st.sampled_from(OPTIONS[name])) for name in chosen}}
    )

    torch.manual_seed(draw(st.integers(0, 999)))
    sizes = [tuple(draw(FEW if small else FEW | MANY)), draw(NARROW if small else NARROW | WIDE)]
    if "scratch_bytes" in ours:
        sizes.append(draw(st.integers(2, 600)))  # the vocabulary
    inputs = to(op.make(*sizes), "cpu", draw(DTYPES))
    for name in list(inputs):
        if name in ("target", "labels") and not is_float(inputs[name]):
            ignored = torch.rand(inputs[name].shape) < draw(st.sampled_from([0, 0.5, 0.95]))
            inputs[name].masked_fill_(ignored, -100).view(-1)[-1] = 1  # PyTorch's mean over none is NaN
        if name == "ids":
            inputs[name].view(-1)[-1] = 1  # or that token might have only padding
        if name in ours and ours[name].default is None and draw(st.integers(0, 2)) == 0:
            del inputs[name]
    trained = [name for name, t in inputs.items() if takes_gradient(name, t)]
    return op, inputs, draw(st.lists(st.sampled_from(trained), unique=True, max_size=len(trained) - 1))


def with_budget(op, inputs, data):
    if "scratch_bytes" not in inspect.signature(op.bare).parameters:
        return op
    tokens = inputs["x"].shape[:-1].numel()
    size = data.draw(st.integers(2 + tokens // 10, 2 + tokens), label="tokens in a chunk")
    return op._replace(options={**op.options, "scratch_bytes": budget(inputs, size)})


def assert_within_rounding(found, expected, op, inputs, frozen):
    """The tensors may be too small for errors to average out, as `assert_right` needs them to.

    So the measure is the larger of eager's error and what a rounding of the inputs does to the truth.
    """
    eps = max(torch.finfo(t.dtype).eps for t in inputs.values() if is_float(t))
    wide = in_float64(inputs)
    shaken = [
        {name: t * (1 + eps * torch.randn_like(t)) if is_float(t) else t for name, t in wide.items()}
        for _ in range(4)
    ]
    truth, eager, *others = (run(op.formula, some, frozen) for some in (wide, inputs, *shaken))
    assert found.keys() == truth.keys()
    for name, t in truth.items():
        assert (found[name].shape, found[name].dtype) == (eager[name].shape, eager[name].dtype), name
        noise = max(eps * t.norm(), *((other[name] - t).norm() for other in (eager, *others)))
        floor = 1e-6 * t.numel() ** 0.5  # statistics are in fp32, and the inputs are near 1
        assert (found[name] - (expected or truth)[name].double()).norm() <= 4 * noise + floor, name


def check(number, examples, names, device, test):
    slow = device.type == "cpu" and runs_kernels(torch.ones(1))  # the interpreter
    options = settings(
        max_examples=examples // 2 if slow else examples,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    seed(number)(options(given(calls(names, slow), st.data())(test)))()


def seeds(count):
    cases = [pytest.param(i, marks=pytest.mark.long if i else ()) for i in range(count)]
    return lambda test: pytest.mark.every_case(pytest.mark.parametrize("number", cases)(test))


@seeds(32)
def test_any_call_gives_what_pytorch_does(number, device):
    def test(call, data):
        op, inputs, frozen = call
        inputs = {name: data.draw(LAYOUTS, label=name)(t.to(device)) for name, t in inputs.items()}
        assert_within_rounding(
            run(with_budget(op, inputs, data).ours, inputs, frozen), None, op, inputs, frozen
        )

    check(number, 20, list(PUBLIC), device, test)


WITH_EPS = {name: op for name, op in OPS.items() if "eps" in op.options}


@pytest.mark.parametrize("op", WITH_EPS.values(), ids=WITH_EPS)
@pytest.mark.every_case
def test_without_eps_the_rows_past_the_edge_add_no_nan(op, triton_device):
    """They are loaded as 0, so their rstd is infinite, and 0 * inf would reach a parameter's gradient."""
    op = op._replace(options={**op.options, "eps": 0.0})
    results = run(op.ours, op.inputs(triton_device, leading=(1, 3)))
    assert [name for name, t in results.items() if not t.isfinite().all()] == []


@seeds(8)
def test_a_heads_result_does_not_depend_on_its_chunks(number, device):
    def test(call, data):
        op, inputs, frozen = call
        inputs = {name: t.to(device) for name, t in inputs.items()}
        chunked, whole = (run(o.ours, inputs, frozen) for o in (with_budget(op, inputs, data), op))
        assert_within_rounding(chunked, whole, op, inputs, frozen)

    check(number, 8, HEADS, device, test)
