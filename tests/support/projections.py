"""Real PEFT and bitsandbytes modules, and a group of them run through `blocks/projection/`."""

import copy
from typing import NamedTuple

import torch
from torch import nn

from liger.blocks import projection
from liger.core.autograd import autocast_dtype, function_inputs
from liger.core.torch_private import untraced
from liger.integrations.projections import describe, tensors_of
from liger.ops.low_rank import reference
from support.compare import assert_close, upstream_for

SALT = 3


class Projected(torch.autograd.Function):
    """Calls the block as a planned layer does."""

    @staticmethod
    def forward(ctx, group, seed, x, residual, *tensors):
        ys, kept = projection.forward(group, tensors, x, seed, SALT, residual)
        ctx.save_for_backward(seed, x, *tensors, *kept)
        ctx.group, ctx.count = group, len(tensors)
        return tuple(ys)

    @staticmethod
    def backward(ctx, *dys):
        (seed, x, *saved), (_, _, needs_dx, needs_residual, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        group, tensors, kept = ctx.group, saved[: ctx.count], saved[ctx.count :]
        dx, carried = projection.input_gradient(group, tensors, kept, seed, SALT, dys, needs, needs_dx)
        x = x if projection.needs_input(group, needs) else None
        gradients = projection.parameter_gradients(group, tensors, kept, carried, x, seed, SALT, dys, needs)
        return None, None, dx, dys[0] if needs_residual else None, *gradients


def read(modules, x):
    """The modules as a `Group` and its flat list of tensors."""
    described = tuple(untraced(describe, module) for module in modules)
    assert not any(isinstance(answer, str) for answer in described), described
    tensors = [t for module, answer in zip(modules, described) for t in tensors_of(module, answer)]
    return projection.Group(described, autocast_dtype(x)), tensors


def ours(modules, x, residual=None, seed=None):
    group, tensors = read(modules, x)
    if seed is None and any(member.has_dropout for member in group.projections):
        seed = projection.new_seed(x.device)
    return Projected.apply(group, seed, *function_inputs(x, residual, *tensors))


def stock(modules, x, residual=None, seed=None):
    return tuple(module(x) if residual is None else residual + module(x) for module in modules)


def mask_of(group, seed, member, shape, salt=SALT):
    adapters = projection.adapters_of(group, seed, salt)
    stays = torch.empty(shape, dtype=torch.bool, device=seed.device)
    reference.draw(reference.Mask(seed, adapters.streams[member], adapters.thresholds[member]), stays)
    return stays


class GivenMask(nn.Module):
    """Dropout with a fixed mask. `stays` is True for the elements that are kept."""

    def __init__(self, stays, p):
        super().__init__()
        self.stays, self.factor = stays, 1 / (1 - p) if p < 1 else 0

    def forward(self, x):
        return x * self.stays * self.factor


class Case(NamedTuple):
    """A group of modules. `lora` holds options of `LoraConfig`, and `quantized` those of `Linear4bit`."""

    widths: tuple = (48, 16, 32)
    in_features: int = 80
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    lora: dict | None = None
    adapter_dtype: torch.dtype = torch.float32
    quantized: dict | None = None
    autocast: torch.dtype | None = None
    x_dtype: torch.dtype | None = None
    residual: torch.dtype | None = None

    def linear(self, width, device):
        linear = nn.Linear(self.in_features, width, self.bias, dtype=self.dtype)
        if self.quantized is None:
            return linear.to(device)
        import bitsandbytes as bnb

        options = {"compute_dtype": self.dtype, "quant_type": "nf4", **self.quantized}
        block_size = options.pop("blocksize", 64)
        packed = bnb.nn.Linear4bit(self.in_features, width, self.bias, **options)
        packed.weight.data, packed.weight.blocksize, packed.bias = linear.weight.data, block_size, linear.bias
        return packed.to(device)

    def model(self, device):
        model = nn.ModuleDict({f"p{i}": self.linear(width, device) for i, width in enumerate(self.widths)})
        if self.lora is not None:
            self.add_adapter(model, "default")
        return model

    def add_adapter(self, model, name, **changes):
        import peft

        model.is_loaded_in_4bit = self.quantized is not None
        options = {"r": 16, "lora_alpha": 24, "target_modules": list(model), "init_lora_weights": False}
        peft.inject_adapter_in_model(peft.LoraConfig(**{**options, **self.lora, **changes}), model, name)
        for key, parameter in model.named_parameters():
            if "lora_" in key and name in key:  # random to the full precision of its dtype
                parameter.data = (torch.randn(parameter.shape) / parameter.shape[-1] ** 0.5).to(
                    parameter.device, self.adapter_dtype
                )

    def inputs(self, device, tokens=37):
        inputs = {"x": torch.randn(tokens, self.in_features).to(device, self.x_dtype or self.dtype)}
        if self.residual:
            inputs["residual"] = 4 * torch.randn(tokens, self.widths[0]).to(device, self.residual)
        return inputs


def run(function, model, inputs, autocast=None, seed=None, frozen=(), upstream=upstream_for):
    """The outputs and every gradient, by name."""
    inputs = {name: t.detach().requires_grad_(name not in frozen) for name, t in inputs.items()}
    with torch.autocast(inputs["x"].device.type, autocast, enabled=autocast is not None):
        ys = function(list(model.values()), **inputs, seed=seed)
    leaves = {name: t for name, t in (*inputs.items(), *model.named_parameters()) if t.requires_grad}
    results = {f"output {i}": y.detach() for i, y in enumerate(ys)}
    tracked = [(y, dy) for y, dy in zip(ys, upstream(ys)) if y.requires_grad]
    if tracked:
        ys, dys = zip(*tracked)
        gradients = torch.autograd.grad(ys, list(leaves.values()), dys, allow_unused=True)
        results.update({f"d{name}": g for name, g in zip(leaves, gradients) if g is not None})
    return results


def with_our_masks(model, x, seed):
    """A copy of the model whose dropout uses the masks that our kernels draw from `seed`."""
    group, _ = read(model.values(), x)
    model = copy.deepcopy(model)
    for i, (module, member) in enumerate(zip(model.values(), group.projections)):
        if member.has_dropout:
            given = GivenMask(mask_of(group, seed, i, x.shape), member.adapter.dropout)
            module.lora_dropout[member.adapter.name] = given
    return model


def in_float64(model):
    """A float64 copy of the model, with its 4-bit weights dequantised."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if getattr(module, "quant_state", None) is not None:
            from bitsandbytes.functional import dequantize_4bit

            state = copy.copy(module.weight.quant_state)
            state.dtype = torch.float32
            plain = nn.Linear(module.in_features, module.out_features, bias=False)
            weight = dequantize_4bit(module.weight.data, state).reshape(state.shape)
            plain.weight, plain.bias = nn.Parameter(weight, requires_grad=False), module.bias
            model.set_submodule(name, plain)
    return model.double()


def assert_right(model, inputs, autocast=None, function=ours, **options):
    """Asserts that we match the modules' outputs, dtypes and gradients, given the same dropout masks."""
    x = inputs["x"]
    seed = projection.new_seed(x.device)
    results, twin = run(function, model, inputs, autocast, seed, **options), with_our_masks(model, x, seed)
    truth = run(stock, in_float64(twin), {name: t.double() for name, t in inputs.items()}, **options)
    eager = run(stock, twin, inputs, autocast, **options)
    dtypes = [x.dtype, autocast, *(getattr(module, "compute_dtype", None) for module in model.modules())]
    eps = max(torch.finfo(dtype).eps for dtype in dtypes if dtype)
    assert results.keys() == eager.keys()
    for name in results:
        assert_close(name, results[name], eager[name], truth[name], eps / 4 if eps > 1e-6 else eps)
    return results
