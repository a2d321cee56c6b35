"""A model under `liger.apply` and its stock twins, which get the same actions and must give the same results.

The twins keep equal weights throughout, so that errors do not add up from step to step.

In 16 bits a third, *wide* twin runs in fp32, and our error against it may be a few times the stock model's.
In fp32 each result has to be within 1e-4 of the stock one's norm. A twin in float64 would be no better a
reference there, because transformers casts its norms, its softmax and its loss to fp32.
"""

import contextlib
import copy
import statistics

import torch
from torch import nn

import liger
from support import setups

#: In 16 bits, by how much our error may exceed the stock model's: in one tensor, and over all of a pass.
#: Both are draws of rounding noise, whose ratio spreads widely for a small tensor.
FACTOR_FOR_ONE, FACTOR_FOR_ALL = 4, 2


def dequantised(parameter):
    state = getattr(parameter, "quant_state", None)
    if state is None:
        return parameter.data
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(parameter.data, state).reshape(state.shape)


def widened(model):
    """A copy in fp32, with plain weights for those in 4 bits."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if hasattr(module, "quant_state"):
            plain = nn.Linear(module.in_features, module.out_features, bias=False)
            plain.weight, plain.bias = nn.Parameter(dequantised(module.weight), False), module.bias
            model.set_submodule(name, plain)
    vars(model).pop("is_loaded_in_4bit", None)
    return model.float()


def bytes_of_weights(model):
    return torch.cat([p.data.flatten().view(torch.uint8) for p in model.parameters()])


def norms(tensors):
    """With one host sync."""
    return torch.stack([t.norm() for t in tensors]).tolist()


def assert_agree(ours, stock, wide, eps):
    """Each is a dictionary of tensors. `wide` is None in fp32."""
    assert ours.keys() == stock.keys(), sorted(ours.keys() ^ stock.keys())
    for name, expected in stock.items():
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, expected.dtype), name
    truth = {name: (wide or stock)[name].double() for name in stock}
    sizes = dict(zip(truth, norms(truth.values())))
    # A gradient that is 0 but for rounding, as a key bias's can be, is measured against the largest one.
    least = 1e-2 * max((size for name, size in sizes.items() if "gradient" in name), default=0) + 1e-30

    def errors(results):
        differences = norms(results[name].double() - t for name, t in truth.items())
        return {
            name: d / max(sizes[name], least * ("gradient" in name), 1e-30)
            for name, d in zip(truth, differences)
        }

    found = errors(ours)
    if wide is None:
        allowed = dict.fromkeys(found, 1e-4)
    else:
        stocks = errors(stock)
        typical = max(statistics.median(stocks.values()), eps / 2)  # one tensor's may be small by luck
        allowed = {name: FACTOR_FOR_ONE * max(error, typical) for name, error in stocks.items()}
    wrong = {
        name: f"{e:.1e}, allowed {allowed[name]:.1e}" for name, e in found.items() if not e <= allowed[name]
    }
    assert not wrong, f"{len(wrong)} of {len(found)} results are off: {wrong}"
    if wide is not None:
        assert statistics.mean(found.values()) <= FACTOR_FOR_ALL * max(
            statistics.mean(stocks.values()), eps / 2
        )


class Twins:
    """`models` holds "stock", in 16 bits "wide", and "ours"."""

    def __init__(self, setup, device, rng, folder):
        self.setup, self.device, self.rng, self.folder = setup, device, rng, folder
        self.models = {name: self.seeded(0, setups.base_model, setup, device) for name in ("stock", "ours")}
        if setup.precision != "fp32":
            self.models["wide"] = widened(self.stock)
        self.is_applied = self.shares_weights = False
        #: The switches that an action may have kept from running, by its cause.
        self.excused = {}
        #: What hooks have seen in the current pass.
        self.seen = {}
        self.hooks, self.patches = contextlib.ExitStack(), contextlib.ExitStack()
        if setup.applied_before_adapter:
            self.apply()
        self.change(setups.CHECKPOINTING[setup.checkpointing])
        self.replace(lambda model: setups.with_adapter(model, setup.adapter))
        if not self.is_applied:
            self.apply()

    @property
    def ours(self):
        return self.models["ours"]

    @property
    def stock(self):
        return self.models["stock"]

    @staticmethod
    def seeded(seed, function, *args):
        torch.manual_seed(seed)
        return function(*args)

    def apply(self):
        liger.apply(self.ours, **self.setup.switches)
        self.is_applied = True

    def batch(self):
        inputs = setups.draw_batch(self.rng, self.setup.padding, self.device)
        print(f"    a batch of {tuple(inputs['input_ids'].shape)}")
        return inputs

    def autocast(self, model):
        dtype = None if model is self.models.get("wide") else setups.PRECISIONS[self.setup.precision].autocast
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def replace(self, function):
        """Put `function(model)` in the place of each twin."""
        seed = self.rng.randrange(1 << 30)
        self.models = {name: self.seeded(seed, function, model) for name, model in self.models.items()}
        self.align_weights()

    def change(self, function):
        self.replace(lambda model: (function(model), model)[1])

    def align_weights(self):
        """Our weights have to be the stock ones, bit for bit. The wide twin is given their values."""
        assert torch.equal(bytes_of_weights(self.ours), bytes_of_weights(self.stock))
        if "wide" in self.models:
            for name, parameter in self.models["wide"].named_parameters():
                parameter.data.copy_(dequantised(self.stock.get_parameter(name)))

    def compare(self, function):
        """`function(model)` gives tensors by name. The gradients and what hooks saw are compared too."""
        results = {}
        for twin, model in self.models.items():
            self.seen.clear()
            found = {name: t.detach() for name, t in self.seeded(0, function, model).items()}
            gradients = {
                f"gradient of {n}": p.grad for n, p in model.named_parameters() if p.grad is not None
            }
            results[twin] = {**found, **gradients}
        eps = setups.PRECISIONS[self.setup.precision].eps
        assert_agree(results["ours"], results["stock"], results.get("wide"), eps)
        self.align_weights()
