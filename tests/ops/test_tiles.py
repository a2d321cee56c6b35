"""The tiled MLPs: the untiled result, without the untiled activations."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import liger
from liger.blocks import tiled as tiles
from support import formulas
from support.compare import assert_close
from support.models import assert_same_step, pair, step

KINDS = {
    "swiglu": (liger.nn.LigerTiledSwiGLUMLP, "silu"),
    "geglu": (liger.nn.LigerTiledGEGLUMLP, "gelu_pytorch_tanh"),
}


def make(kind, device, num_shards=None):
    module, activation = KINDS[kind]
    config = SimpleNamespace(hidden_size=16, intermediate_size=40, hidden_act=activation)
    return module(config, num_shards).to(device)


def untiled(mlp, kind):
    return lambda x: mlp.down_proj(getattr(formulas, kind)(mlp.gate_proj(x), mlp.up_proj(x)))


def results(call, mlp, x):
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    y = call(x)
    return y, *torch.autograd.grad(y.sin().sum(), (x, *mlp.parameters()))


def tile_lengths(mlp, x):
    lengths = []
    mlp.up_proj.register_forward_hook(lambda module, inputs, output: lengths.append(output.shape[-2]))
    mlp(x)
    return lengths


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(2, 7), (7,), (1, 2), (), (2, 1, 4)], ids=str)
def test_any_shape_and_more_tiles_than_tokens(kind, shape, device):
    mlp, x = make(kind, device, 3), torch.randn(*shape, 32, device=device)[..., ::2]
    torch.testing.assert_close(results(mlp, mlp, x), results(untiled(mlp, kind), mlp, x))
    with torch.inference_mode():
        torch.testing.assert_close(mlp(x), untiled(mlp, kind)(x))


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_eight_tiles_in_bf16_stay_near_eagers_error(autocast, device):
    mlp, x = make("swiglu", device, 8), torch.randn(2, 64, 16, device=device)
    if not autocast:
        mlp, x = mlp.bfloat16(), x.bfloat16()
    wide = copy.deepcopy(mlp).double()
    truth = results(untiled(wide, "swiglu"), wide, x.double())
    ours, eager = (
        results(torch.autocast(device.type, torch.bfloat16, autocast)(call), mlp, x)
        for call in (mlp, untiled(mlp, "swiglu"))
    )
    for name, *tensors in zip(("y", "dx", "dgate", "dup", "ddown"), ours, eager, truth):
        assert_close(name, *tensors, 2**-7, 1.5 if name in ("y", "dx") else 2.5)


def test_only_the_input_is_kept_for_backward(triton_device, launches):
    mlp, x = make("swiglu", triton_device, 4), torch.randn(2, 8, 16, device=triton_device, requires_grad=True)
    kept = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.add(t.untyped_storage().data_ptr() if t.numel() else None) or t, lambda t: t
    ):
        y = mlp(x)
    assert kept - {None} == {x.untyped_storage().data_ptr()}
    y.sum().backward()
    assert launches == {"glu._glu": 4 * 3}  # forward, again, and backward


def test_dropout_in_a_projection_is_replayed(reference_device):
    mlp, x = make("swiglu", "cpu", 3), torch.randn(2, 6, 16)
    mlp.up_proj = torch.nn.Sequential(torch.nn.Dropout(0.5), mlp.up_proj)

    def tile_by_tile(x):
        return torch.cat([untiled(mlp, "swiglu")(tile) for tile in x.chunk(3, 1)], 1)

    torch.testing.assert_close(results(mlp, mlp, x), results(tile_by_tile, mlp, x))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((1, 4095), [4095]), ((2, 2049), [1024, 1025]), ((1, 40_000), [5000] * 8), ((20_000, 1), [1])],
    ids=str,
)
def test_tiles_grow_in_number_with_the_tokens(shape, expected):
    assert tile_lengths(make("swiglu", "meta"), torch.empty(*shape, 16, device="meta")) == expected


def test_with_sharded_projections_every_rank_makes_the_same_calls(mesh, reference_device):
    mlp = make("swiglu", "cpu")
    torch.distributed.fsdp.fully_shard(mlp.down_proj, mesh=mesh)
    assert tile_lengths(mlp, torch.ones(1, 3, 16)) == [0] * 5 + [1] * 3


def test_one_graph_for_every_length(triton_device, launches):
    mlp = make("geglu", triton_device, 2)
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (6, 9, 12):
        x = torch.randn(3, length, 16, device=triton_device)
        with torch.compiler.set_stance("default" if length == 6 else "fail_on_recompile"):
            torch.testing.assert_close(results(compiled, mlp, x), results(untiled(mlp, "geglu"), mlp, x))
    assert launches["glu._glu"] >= 3 * 2 * 2


@pytest.mark.parametrize(
    "engine", ["plain", "checkpointing", pytest.param("compile", marks=pytest.mark.long), "ddp"]
)
def test_the_switch_of_apply(engine, monkeypatch, mesh, triton_device, launches):
    monkeypatch.setattr(tiles, "_MIN_TILE_TOKENS", 6)
    stock, model = pair("llama", triton_device, num_hidden_layers=1)
    assert liger.apply(model, tiled_mlp=True).left == ()
    if engine == "checkpointing":
        model.gradient_checkpointing_enable()
    wrap = {
        "compile": lambda: torch.compile(model, fullgraph=True, backend="aot_eager"),
        "ddp": lambda: DistributedDataParallel(model),
    }
    assert_same_step(step(model, call=wrap.get(engine, lambda: model)()), step(stock))
    # Two tiles run forward, again, and backward. The layer's checkpoint replays up to the last tile.
    passes = 2 if engine == "compile" else 3  # the compiler sees that backward writes the product anyway
    assert launches["glu._glu"] == 2 * passes + (engine == "checkpointing")


@pytest.mark.parametrize(("shards", "error"), [(0, ValueError), (2.0, TypeError)])
def test_a_bad_number_of_tiles(shards, error):
    with pytest.raises(error, match="num_shards is"):
        make("swiglu", "cpu", shards)
