"""Layers that users write: planned if every operation is accounted for, or else left, with the reason."""

import contextvars
import copy
import dataclasses
import enum
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import liger

WIDTH = 8
KEPT = []


class Mixer(nn.Module):
    """A child that no stage computes, so a plan calls it."""

    def __init__(self, finish=lambda y: y):
        super().__init__()
        self.weight, self.finish = nn.Parameter(torch.randn(WIDTH, WIDTH)), finish

    def forward(self, x):
        return self.finish((x @ self.weight).cumsum(-2).tanh())


class Flat(nn.Module):
    """A child that needs a contiguous input, and stores a statistic that its layer can read."""

    statistic = None

    def forward(self, x):
        self.statistic = x.square().mean()
        return x.view(-1).tanh().view(x.shape)


class Layer(nn.Module):
    def __init__(self, code, finish=lambda y: y):
        super().__init__()
        self.norm, self.second_norm = LlamaRMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mixer, self.wide, self.out = Mixer(finish), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain, self.code = nn.Parameter(torch.randn(WIDTH)), code
        self.rectify, self.flat = nn.ReLU(inplace=True), Flat()

    def forward(self, x, extra=None):
        return self.code(self, x, extra)


def in_place_on_a_branch(m, x, _):
    y = m.out(m.norm(x))
    y += x
    y *= 0.5
    return y


def in_place_on_the_stream(m, x, _):
    stream = m.out(x)
    stream += m.mixer(m.norm(x))
    return stream


def unused_columns(m, x, _):
    a, _, c = m.wide(m.norm(x)).chunk(3, -1)
    return x + m.out(a) + c


def overlapping_columns(m, x, _):
    wide = m.wide(m.norm(x))
    return wide[..., :8] + wide[..., 4:12]


def unpacks(m, x, _):
    y, statistic = m.mixer(m.norm(x))
    return x + y, statistic


def takes_either(m, x, _):
    y = m.mixer(m.norm(x))
    return x + (y[0] if isinstance(y, tuple) else y)


def scales_a_copy(m, x, _):
    stream = x + m.out(m.norm(x))
    return m.rectify(stream * 1.0) + stream


PLANNED = {
    "norm before": Layer(lambda m, x, _: x + m.out(m.norm(x))),
    "norm after": Layer(lambda m, x, _: m.second_norm(x + m.out(m.norm(m.mixer(x) + x)))),
    "norms around": Layer(lambda m, x, _: x + m.second_norm(m.mixer(m.norm(x)))),
    "parallel branches": Layer(lambda m, x, _: x + m.mixer(y := m.norm(x)) + 0.3 * m.out(y)),
    "a projection that a child ignores": Layer(
        lambda m, x, _: x + m.out(y := m.norm(x)) + m.mixer(m.wide(y)[..., :WIDTH]), torch.detach
    ),
    "one projection twice": Layer(lambda m, x, _: m.out(y := m.norm(x)) + m.out(m.norm(y))),
    "a stream of its own": Layer(lambda m, x, extra: m.out(m.norm(x + extra)) + extra),
    "a layer scale": Layer(lambda m, x, _: x + m.gain * m.out(m.norm(x))),
    "dropout": Layer(lambda m, x, _: x + F.dropout(m.out(m.norm(x)), 0.5, m.training)),
    "a result that broadcasts": Layer(lambda m, x, _: m.norm(x + m.mixer(x)), lambda y: y[..., :1, :]),
    "a result that the stream broadcasts to": Layer(
        lambda m, x, _: m.mixer(x) + m.out(m.norm(x)), lambda y: torch.stack((y, -y))
    ),
    "a tuple": Layer(unpacks, lambda y: (y, y.mean())),
    "a tuple, or not": Layer(takes_either, lambda y: (y, None, None)),
    "in place on a branch": Layer(in_place_on_a_branch),
    "in place on the stream": Layer(in_place_on_the_stream),
    "unused columns": Layer(unused_columns),
    "overlapping columns": Layer(overlapping_columns),
    "a copy that a child changes": Layer(scales_a_copy),
    "dense columns for a child": Layer(
        lambda m, x, _: x + m.flat(m.wide(m.norm(x))[..., :WIDTH].contiguous())
    ),
    "a dense result for a child": Layer(
        lambda m, x, _: m.out(m.flat(m.mixer(m.norm(x)).contiguous())), lambda y: y.mT.contiguous().mT
    ),
    "a result in the shape of another": Layer(
        lambda m, x, _: m.out(m.norm(x)) + m.flat(x).view(m.mixer(x).shape)
    ),
}


def keeps(m, x, _):
    KEPT.append(y := m.out(m.norm(x)))
    return x + y


def writes(m, x, _):
    m.last = y = m.out(m.norm(x))
    return x + y


def hooks(m, x, _):
    (y := m.norm(x)).register_hook(lambda g: 2 * g)
    return x + m.out(y)


def changes_a_weight(m, x, _):
    m.out.weight.data.clamp_(-0.1, 0.1)
    return x + m.out(m.norm(x))


def without_autograd(m, x, _):
    with torch.no_grad():
        y = m.norm(x)
    return x + m.out(y)


def under_autocast(m, x, _):
    with torch.autocast("cpu"):
        return x + m.out(m.norm(x))


def keeps_a_further_result(m, x, _):
    y = m.mixer(m.norm(x))
    if isinstance(y, tuple):
        y = y[0] * y[1]
    return x + y


def drops_what_is_none(m, x, _):
    y, first, second = m.mixer(m.norm(x))
    return x + m.out(y), *(item for item in (first, second) if item is not None)


def compares_shapes(m, x, _):
    y, z = m.mixer(m.norm(x)), m.flat(x)
    return m.out(y) + z if y.shape == z.shape else m.out(y) - z


FACTOR, LOCAL = contextvars.ContextVar("factor", default=1.0), threading.local()
FACTORS = np.ones(2)

LEFT = {
    "a value that it keeps": (Layer(keeps), "it writes to something outside itself"),
    "an attribute that it writes": (Layer(writes), "it writes its attribute last"),
    "a hook on a value": (Layer(hooks), "(register_hook)"),
    "a weight that it changes": (Layer(changes_a_weight), "no stage has (data)"),
    "a part without autograd": (Layer(without_autograd), "switches autograd"),
    "a part under autocast": (Layer(under_autocast), "another autocast"),
    "a checkpoint inside": (
        Layer(lambda m, x, _: x + checkpoint(m.out, m.norm(x), use_reentrant=True)),
        "it ",
    ),
    "a branch on the length": (
        Layer(lambda m, x, _: x + m.out(m.norm(x)) if x.shape[-2] > 4 else x),
        "number of tokens",
    ),
    "a factor from the length": (
        Layer(lambda m, x, _: x + m.out(m.norm(x)) * (1 + int(x.shape[-2]))),
        "number of tokens",
    ),
    "a limit on the length": (Layer(lambda m, x, _: m.out(m.norm(x))[..., :64, :]), "part of the tokens"),
    "a shift along the tokens": (Layer(lambda m, x, _: x + m.out(m.norm(x)).roll(1, -2)), "(roll)"),
    "a further result that counts": (Layer(keeps_a_further_result, lambda y: (y, y.mean())), "it "),
    "further results that may be None": (
        Layer(drops_what_is_none, lambda y: (y, None, y.mean())),
        "what a child returns",
    ),
    "a branch on two shapes": (Layer(compares_shapes, lambda y: y[:, :1]), "number of tokens"),
    "a child that pools tokens": (
        Layer(lambda m, x, _: m.mixer(m.out(m.norm(x))).reshape(x.shape[0], -1, WIDTH), lambda y: y[:, ::2]),
        "only the run knows",
    ),
    "what a child leaves behind": (
        Layer(lambda m, x, _: (m.flat(m.out(m.norm(x))), m.flat.statistic)),
        "it reads statistic, which a child writes",
    ),
    "a context variable": (Layer(lambda m, x, _: FACTOR.get() * m.out(m.norm(x))), "context variable"),
    "a thread's variable": (
        Layer(lambda m, x, _: getattr(LOCAL, "on", 2) * m.out(m.norm(x))),
        "thread-local",
    ),
    "an array": (Layer(lambda m, x, _: float(FACTORS[0]) * m.out(m.norm(x))), "NumPy array"),
}


def results(layer, *inputs):
    leaves = [t.clone().requires_grad_() for t in inputs]
    torch.manual_seed(1)
    outputs = torch.utils._pytree.tree_leaves(layer(*(1 * t for t in leaves)))
    sum(y.sin().sum() for y in outputs).backward()
    KEPT.clear()
    return outputs, [t.grad for t in (*leaves, *layer.parameters())]


@pytest.mark.parametrize("name", PLANNED)
@pytest.mark.parametrize("leading", [(2, 3), (4,)], ids=str)
def test_a_layer_that_is_accounted_for(name, leading, device):
    stock = copy.deepcopy(PLANNED[name]).to(device)
    ours, inputs = copy.deepcopy(stock), [torch.randn(s, device=device) for s in ((*leading, WIDTH), WIDTH)]
    liger.apply(ours)
    torch.testing.assert_close(results(ours, *inputs), results(stock, *inputs), rtol=1e-4, atol=1e-4)
    assert ("fusions", "") in [(entry.op, entry.name) for entry in liger.report(ours).swapped]


@pytest.mark.parametrize("name", LEFT)
def test_a_layer_that_only_looks_like_one(name, reference_device):
    stock, reason = copy.deepcopy(LEFT[name])
    ours, x = copy.deepcopy(stock), torch.randn(2, 70, WIDTH)
    (entry,) = (entry for entry in liger.apply(ours).left if entry.name == "")
    assert reason in entry.reason
    assert not KEPT
    torch.testing.assert_close(results(ours, x), results(stock, x), rtol=1e-4, atol=1e-4)


class AddsInPlace(Layer):
    def forward(self, hidden):
        residual = hidden
        residual += self.out(self.norm(hidden))
        return residual


@pytest.mark.parametrize("fusions", [True, False])
def test_a_stream_that_is_changed_in_place(fusions, device):
    """The stock norm keeps a copy in fp32, so its input is free to change."""
    stock = AddsInPlace(None).to(device, torch.bfloat16)
    ours, x = copy.deepcopy(stock), torch.randn(2, 3, WIDTH, device=device).bfloat16()
    liger.apply(ours, fusions=fusions)
    torch.testing.assert_close(results(ours, x), results(stock, x), rtol=3e-2, atol=3e-2)
    assert ours(given := x.clone()) is given


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x, _: x + m.out(m.norm(x)) * (1 / (1 + m.layer_idx)),
        lambda m, x, _: x + m.out(m.norm(x)) * (1.0, 2.0, 3.0)[m.layer_idx],
        lambda m, x, _: m.out(m.norm(x)) + (x if m.layer_idx else m.mixer(x)),
    ],
    ids=["a factor", "an index", "a branch"],
)
def test_layers_that_depend_on_their_index_get_a_plan_each(code, reference_device):
    stock, x = nn.Sequential(*(Layer(code) for _ in range(3))), torch.randn(2, 3, WIDTH)
    for index, layer in enumerate(stock):
        layer.layer_idx = index
    liger.apply(ours := copy.deepcopy(stock))
    torch.testing.assert_close(results(ours, x), results(stock, x), rtol=1e-4, atol=1e-4)
    assert [entry.name for entry in liger.report(ours).swapped if entry.op == "fusions"] == ["0", "1", "2"]


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float


class Schedule:
    factor = 1.0

    def __init__(self, **settings):
        vars(self).update(settings)

    def __call__(self):
        return self.factor


def sets_the_factor(setting):
    setting.factor = 3.0


def exchanges_a_member(setting):
    setting.clear()
    setting.add(3)


#: How a layer's setting is made from a number, how its code reads that, and how it changes in place.
SETTINGS = {
    "a NumPy number": (np.float32, float, None),
    "an enum": (enum.Enum("Depth", "FIRST SECOND"), lambda setting: setting.value, None),
    "a range": (range, len, None),
    "a set": (lambda n: {n}, max, exchanges_a_member),
    "slots": (Slotted, lambda setting: setting.factor, sets_the_factor),
    "a callable": (lambda n: Schedule(factor=n), lambda setting: setting(), sets_the_factor),
    "a class's default": (lambda n: Schedule(number=n), lambda setting: setting.factor, sets_the_factor),
    "an absent field": (
        lambda n: types.SimpleNamespace(number=n),
        lambda setting: getattr(setting, "factor", 1.0),
        sets_the_factor,
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_differs_between_layers_or_changes(name, reference_device):
    make, read, change = SETTINGS[name]
    layers = [Layer(lambda m, x, _: x + m.out(m.norm(x)) * read(m.setting)) for _ in range(2)]
    for number, layer in enumerate(layers, 1):
        layer.setting = make(number)
    stock, x = nn.Sequential(*layers), torch.randn(2, 3, WIDTH)
    liger.apply(ours := copy.deepcopy(stock))
    torch.testing.assert_close(results(ours, x), results(stock, x), rtol=1e-4, atol=1e-4)
    for model in (stock, ours) if change else ():
        change(model[0].setting)
    torch.testing.assert_close(results(ours, x), results(stock, x), rtol=1e-4, atol=1e-4)
    assert [entry.name for entry in liger.report(ours).swapped if entry.op == "fusions"] == ["0", "1"]


def test_a_child_that_returns_no_tensor_is_named(reference_device):
    liger.apply(layer := Layer(lambda m, x, _: m.out(m.norm(x)) + m.mixer(x), lambda y: 1.0))
    with pytest.raises(TypeError, match=r"got a float from its Mixer, .* fusions=False"):
        layer(torch.randn(2, WIDTH))


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: (y, y.mean())], ids=["a tensor", "a pair"])
def test_a_further_result_is_handed_on_if_the_child_has_one(finish, reference_device):
    def code(m, x, _):
        y = m.mixer(m.norm(x))
        y, auxiliary = y if isinstance(y, tuple) else (y, None)
        return x + m.out(y), auxiliary

    stock, x = Layer(code, finish), torch.randn(2, 3, WIDTH)
    liger.apply(ours := copy.deepcopy(stock))
    torch.testing.assert_close(ours(x), stock(x))
    assert "fusions" in {entry.op for entry in liger.report(ours).swapped}
