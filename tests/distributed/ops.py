"""The ops on `DTensor` arguments, against the formula on whole tensors."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import liger
from liger import functional
from support import formulas
from support.compare import assert_right
from support.table import HEAD_OPTIONS, OBJECTIVES, OPS, head_inputs, logits_inputs, to


def spread(function, mesh, **placements):
    """`function` on whole tensors that are split on the way in, and gathered on the way out."""

    def split(t, placement):
        return DTensor.from_local(t, mesh, [Replicate()]).redistribute(placements=[placement])

    def call(**inputs):
        y = function(**{n: split(t, placements[n]) if n in placements else t for n, t in inputs.items()})
        return y.full_tensor() if isinstance(y, DTensor) else y

    return call


class Traffic(TorchDispatchMode):
    """The shape of the first tensor in each collective."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace and function.__name__.startswith(("all", "reduce")):
            self.shapes.append(tuple(tree_leaves(args)[0].shape))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("placement", [Shard(1), Shard(0), Shard(2), Replicate()], ids=str)
def test_norms(name, placement, mesh, device):
    op = OPS[name]
    inputs = op.inputs(device, torch.float32)
    ours = spread(op.ours, mesh, **{**dict.fromkeys(inputs, Replicate()), "x": placement})
    assert_right(ours, op.formula, inputs)


def test_a_norm_on_a_sharded_sequence_exchanges_nothing_and_keeps_it_sharded(mesh, device):
    x, weight = OPS["rms_norm"].inputs(device).values()
    x, weight = distribute_tensor(x, mesh, [Shard(1)]), distribute_tensor(weight, mesh, [Replicate()])
    with Traffic() as traffic:
        y = functional.rms_norm(x.requires_grad_(), weight.requires_grad_())
        dx, dweight = torch.autograd.grad(y, (x, weight), y)
    assert (y.placements, dx.placements, traffic.shapes[1:]) == ((Shard(1),), (Shard(1),), [])
    assert traffic.shapes == ([] if dweight.placements[0].is_partial() or mesh.size() == 1 else [(48,)])


def test_partial_sums_are_added_up_before_a_norm_or_a_gate(mesh, device):
    x = torch.randn(3, 8, device=device)
    parts = DTensor.from_local(x / mesh.size(), mesh, [Partial()])
    torch.testing.assert_close(functional.rms_norm(parts).full_tensor(), formulas.rms_norm(x))
    torch.testing.assert_close(functional.swiglu(parts, parts).full_tensor(), formulas.swiglu(x, x))


@pytest.mark.parametrize("placement", [Shard(2), Shard(1)], ids=str)
def test_a_gated_activation(placement, mesh, device):
    op = OPS["swiglu"]
    assert_right(spread(op.ours, mesh, gate=Shard(2), up=placement), op.formula, op.inputs(device))


OPTIONS = {
    "plain": {},
    "per token": {"reduction": "none"},
    "everything": HEAD_OPTIONS,
    "class weights": {"label_smoothing": 0.2, "reduction": "sum"},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_vocabulary_parallel_head(options, dtype, mesh, device):
    """129 classes split unevenly, and across the bound at which a rank alone would cut other chunks."""
    inputs = to(head_inputs((2, 5), 16, 129), device, dtype)
    if options == "class weights":
        inputs["class_weight"] = torch.rand(129, device=device)
    head = partial(functional.linear_cross_entropy, scratch_bytes=5000, **OPTIONS[options])
    assert_right(
        spread(head, mesh, weight=Shard(0), bias=Shard(0)),
        partial(formulas.linear_cross_entropy, **OPTIONS[options]),
        inputs,
        factors={"dweight": 2.5, "dbias": 2.5},
    )


@pytest.mark.parametrize("placement", [Replicate(), Shard(1)], ids=str)
def test_the_head_takes_sharded_tokens_and_labels(placement, mesh, device):
    inputs = to(head_inputs((2, 5), 16, 40), device, torch.float32)
    placements = {"x": placement, "target": placement, "weight": Shard(0), "bias": Replicate()}
    assert_right(
        spread(functional.linear_cross_entropy, mesh, **placements), formulas.linear_cross_entropy, inputs
    )


def test_the_head_exchanges_statistics_and_dx_but_no_logits(mesh, device, monkeypatch):
    x, weight, _, target = to(head_inputs((10,), 16, 300), device, torch.float32).values()
    weight = distribute_tensor(weight, mesh, [Shard(0)]).requires_grad_()
    with Traffic() as traffic:
        gather = dist.all_gather  # no mode sees into our op
        monkeypatch.setattr(
            dist, "all_gather", lambda *args: traffic.shapes.append(args[1].shape) or gather(*args)
        )
        functional.linear_cross_entropy(x.requires_grad_(), weight, target).backward()
    assert traffic.shapes == [(4, 10), (10, 16)][: 1 + (mesh.size() > 1)]
    assert weight.grad.placements == (Shard(0),)


@pytest.mark.long
def test_the_head_compiles(mesh, device):
    inputs = to(head_inputs((6,), 16, 40), device, torch.float32)
    compiled = torch.compile(functional.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_right(
        spread(compiled, mesh, weight=Shard(0), bias=Shard(0)), formulas.linear_cross_entropy, inputs
    )


EXTREMES = {
    "large": lambda z, target: 1e4 * z,
    "far from zero": lambda z, target: z + 1e4,
    "confident": lambda z, target: z.scatter(1, target[:, None], 12.0),
    "wrong by 200": lambda z, target: z.scatter(1, target[:, None], -200.0),
    "a rank of -inf": lambda z, target: z.masked_fill(torch.arange(40, device=z.device) < 20, -torch.inf),
}


@pytest.mark.parametrize("extreme", EXTREMES.values(), ids=EXTREMES)
def test_extreme_logits(extreme, mesh, device):
    target = torch.tensor([20, 39, 25, 31], device=device)
    inputs = {"logits": extreme(torch.randn(4, 40, device=device), target), "target": target}
    loss = partial(functional.cross_entropy, reduction="none")
    assert_right(
        spread(loss, mesh, logits=Shard(1)), partial(formulas.cross_entropy, reduction="none"), inputs
    )


def test_a_nan_reaches_every_rank_unless_its_token_is_ignored(mesh, device):
    logits, target = torch.randn(3, 8, device=device), torch.tensor([1, -100, 1], device=device)
    logits[:2, -1] = torch.nan
    losses = spread(partial(functional.cross_entropy, reduction="none"), mesh, logits=Shard(1))
    assert losses(logits=logits, target=target).isnan().tolist() == [True, False, False]


def test_the_modules_extras(mesh, device):
    x, weight, _, target = to(head_inputs((9,), 16, 41), device, torch.float32).values()
    module = liger.nn.LigerFusedLinearCrossEntropyLoss(
        lse_square_scale=0.1, use_token_scaling=True, return_z_loss=True, return_predicted_tokens=True
    )
    split = distribute_tensor(weight, mesh, [Shard(0)])
    ours, whole = (module(w, x.requires_grad_(), target) for w in (split, weight))
    torch.testing.assert_close(vars(ours), vars(whole))
    torch.testing.assert_close(*(torch.autograd.grad(output.loss, x) for output in (ours, whole)))


@pytest.mark.parametrize(("formula", "smoothing"), [("pytorch", 0.1), ("megatron", 0.1 * 40 / 39)])
def test_ligers_module_on_local_logits(formula, smoothing, mesh, device):
    module = liger.nn.LigerVocabParallelCrossEntropy(label_smoothing=0.1, label_smoothing_formula=formula)
    ours = spread(
        lambda logits, target: module(logits.to_local(), target, mesh.get_group()), mesh, logits=Shard(2)
    )
    expected = partial(formulas.cross_entropy, reduction="none", label_smoothing=smoothing)
    assert_right(ours, expected, to(logits_inputs((5, 2), 40), device, torch.float32))


@pytest.mark.parametrize("entropy", [False, True])
def test_ligers_function_on_a_local_part_of_the_head(entropy, mesh, device):
    def ours(x, weight, target):
        function = liger.nn.functional.liger_fused_linear_scaled_cross_entropy_tp
        return function(x, weight.to_local(), target, mesh.get_group(), 0.7, return_entropy=entropy)

    def expected(x, weight, target):
        stats = formulas.token_stats(x, weight, target, temperature=0.7)
        return (-stats.logp, stats.entropy)[: 1 + entropy]

    inputs = {n: t for n, t in to(head_inputs((2, 3), 16, 40), device, torch.float32).items() if n != "bias"}
    assert_right(spread(ours, mesh, weight=Shard(0)), expected, inputs)


@pytest.mark.no_launch
def test_misuse_is_refused_on_every_rank(mesh, device):
    x, weight, bias, target = to(head_inputs((4,), 16, 40), device, torch.float32).values()
    for placement in (Shard(1), Replicate()):
        with pytest.raises(
            TypeError, match=rf"weight is a DTensor with placements \({type(placement).__name__}"
        ):
            functional.linear_cross_entropy(x, distribute_tensor(weight, mesh, [placement]), target)
    split = distribute_tensor(weight, mesh, [Shard(0)])
    with pytest.raises(TypeError, match="expected bias to be a DTensor on the same mesh"):
        functional.linear_cross_entropy(x, split, target, bias=bias)
    if mesh.size() > 1:
        with pytest.raises(ValueError, match="leaves one of 2 ranks empty"):
            functional.linear_cross_entropy(x, distribute_tensor(weight[:1], mesh, [Shard(0)]), target * 0)
        module = liger.nn.LigerVocabParallelCrossEntropy(
            label_smoothing=0.1, label_smoothing_mode="partition"
        )
        with pytest.raises(ValueError, match="gives each rank another loss"):
            module(x, target, dist.group.WORLD)


@pytest.mark.parametrize("name", ["grpo", "score_centering"])
@pytest.mark.parametrize("counted", [False, True], ids=["all-reduced", "num_items_in_batch"])
def test_a_policy_loss_averages_to_the_mean_over_all_ranks_tokens(name, counted, fast_mesh):
    op = OBJECTIVES[name]
    inputs = op.inputs(fast_mesh.device_type, torch.float32)
    own = {key: t.chunk(fast_mesh.size())[dist.get_rank()] if len(t) == 4 else t for key, t in inputs.items()}
    loss = op.ours(**own, num_items_in_batch=inputs["attention_mask"].sum() if counted else None)
    dist.all_reduce(loss)
    torch.testing.assert_close(loss / fast_mesh.size(), op.formula(**inputs))
