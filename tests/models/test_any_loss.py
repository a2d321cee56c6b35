"""`any_loss`: heads whose loss is not transformers' causal one, against the stock model."""

import contextlib
import copy
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import liger
from liger.integrations.head import compiled_loss
from liger.integrations.head.call import HeadCall
from support import families
from support.models import (
    TRAINING,
    assert_same_step,
    padded_batch,
    pair,
    reason_left,
    small,
    tokenizer,
    with_lora,
)

FUSED = "fused_linear_cross_entropy"
V = 24
IDS = torch.randint(V, (3, 6), generator=torch.Generator().manual_seed(0))
Y = IDS.roll(1).masked_fill(IDS % 4 == 0, -100)
KEEP = IDS % 3 != 0
WEIGHTS = torch.linspace(0.5, 2, IDS.numel()).view(IDS.shape)


class Tiny(nn.Module):
    """As nanoGPT: tied, and with a loss of its own if it gets one."""

    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(V, 8), nn.Embedding(8, 8)
        self.mlp = nn.Sequential(nn.Linear(8, V), nn.Tanh(), nn.Linear(V, 8))  # as wide as the vocabulary
        self.lm_head = nn.Linear(8, V)
        self.lm_head.weight = self.wte.weight
        self.heads = nn.ModuleList(nn.Linear(8, V, bias=False) for _ in range(2))
        self.offset = nn.Parameter(torch.randn(1, V))

    def forward(self, ids, loss=None):
        hidden = self.mlp(self.wte(ids) + self.wpe.weight[: ids.shape[1]])
        logits = self.lm_head(hidden)
        return logits if loss is None else loss(logits, self, hidden)


@pytest.fixture
def tiny(reference_device):
    stock = Tiny()
    liger.apply(model := copy.deepcopy(stock), any_loss=True)
    return stock, model


def trained(model, compute):
    model.zero_grad()
    loss = compute(model)
    (3 * loss).backward()
    return {"loss": loss.detach(), **{n: p.grad for n, p in model.named_parameters() if p.grad is not None}}


def ce(z, y=Y, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), y.reshape(-1), **options)


def in_place(z, m, _):
    early = z.view(-1, V)
    z /= 2
    z += m.offset
    return ce(early)


def bias_that_changes(z, *_):
    bias = torch.arange(V) / 4
    biased = z.add(other=bias)
    bias.zero_()
    return ce(biased)


def medusa(z, m, h):
    stacked = torch.stack([z, *(head(h) for head in m.heads)])
    return sum(0.8**i * ce(stacked[i, :, : -1 - i].contiguous(), Y[:, 1 + i :]) for i in range(3))


def smoother(z, *_):
    return transformers.trainer_pt_utils.LabelSmoother(0.2)({"logits": z}, Y, shift_labels=True)


#: Functions of the logits, the model and the hidden states.
FUSABLE = {
    "flat": lambda z, *_: F.cross_entropy(z.view(-1, z.size(-1)), Y.view(-1)),
    "shifted": lambda z, *_: nn.CrossEntropyLoss()(
        z[..., :-1, :].contiguous().float().view(-1, V), Y[..., 1:].reshape(-1)
    ),
    "classes second": lambda z, *_: F.cross_entropy(z.transpose(1, 2), Y),
    "classes second, scaled": lambda z, *_: F.cross_entropy(z.permute(0, 2, 1) * 2, Y),
    "time first": lambda z, *_: ce(z.transpose(0, 1), Y.T),
    "masked": lambda z, *_: ce(z[KEEP], Y[KEEP]),
    "by number": lambda z, *_: ce(z[[2, 0, 2], [1, 5, 1]], IDS[0, :3]),
    "the last token": lambda z, *_: ce(z[:, -1], IDS[:, 0]),
    "every other token": lambda z, *_: ce(z[1:, 1::2], Y[1:, 1::2]),
    "some classes": lambda z, m, _: ce((z + m.offset)[..., 3:11], IDS % 8),
    "softcap": lambda z, *_: ce(torch.tanh(z / 3) * 3),
    "a bias after a scale": lambda z, m, _: ce(m.offset + -z / 2),
    "a bias that changes": bias_that_changes,
    "in place": in_place,
    "options": lambda z, *_: ce(
        z, IDS, weight=torch.linspace(1, 2, V), label_smoothing=0.1, ignore_index=int(IDS[0, 0])
    ),
    "NumPy's numbers": lambda z, *_: ce(z, IDS, ignore_index=np.int64(3), label_smoothing=np.float32(0.1)),
    "new tensors": lambda z, *_: z.new_zeros(()) + ce(z, weight=z.new_full((V,), 2)),
    "summed": lambda z, *_: ce(z, reduction="sum"),
    "weighted by token": lambda z, *_: (
        F.cross_entropy(z.movedim(-1, 1), Y, reduction="none") * WEIGHTS
    ).sum(),
    "in chunks": lambda z, *_: sum(ce(a, b, reduction="sum") for a, b in zip(z.split(4, 1), Y.split(4, 1))),
    "nll_loss": lambda z, *_: F.nll_loss(F.log_softmax(z, -1).flatten(0, 1), Y.flatten()),
    "gather": lambda z, *_: (z.log_softmax(2).gather(-1, IDS[..., None]).squeeze(-1) * WEIGHTS).mean(),
    "transformers' smoother": smoother,
}
SEVERAL_HEADS = {
    "two heads": lambda z, m, h: ce(z) + ce(m.heads[0](h), IDS),
    "one head twice": lambda z, m, h: ce(z) + ce(m.lm_head(h.sin())[:, 1:], Y[:, :-1]),
    "stacked heads": medusa,
    "stacked by sequence": lambda z, m, h: ce(torch.stack([z, m.heads[1](h)], 1)[:, 1]),
    "concatenated": lambda z, m, h: ce(torch.cat([z, m.heads[1](h[:, :2])], 1)[:, 6:], Y[:, :2]),
}


def computing(loss, where):
    """The loss inside the model's forward, or on what that returns."""

    def compute(model):
        if where == "inside":
            return model(IDS, loss)
        z, hidden = model(IDS, lambda z, m, h: (z, h))
        return loss(z, model, hidden)

    return compute


FUSED_STEPS = {
    **{
        f"{name}, {at}": computing(loss, at) for name, loss in FUSABLE.items() for at in ("inside", "outside")
    },
    **{name: computing(loss, "inside") for name, loss in SEVERAL_HEADS.items()},
    "heads that leave stacked": lambda model: sum(
        map(ce, model(IDS, lambda z, m, h: torch.stack([head(h) for head in m.heads])).unbind())
    ),
}


@pytest.mark.parametrize("compute", FUSED_STEPS.values(), ids=FUSED_STEPS)
def test_a_cross_entropy_builds_no_logits(compute, tiny, built_logits):
    stock, model = tiny
    assert_same_step(trained(model, compute), trained(stock, compute))
    assert (built_logits, reason_left(model, FUSED)) == ([], None)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, upstream):
        return -upstream


def written_through_a_view(z, *_):
    flat = z.view(-1, V)
    flat[:, 0] = 5
    return ce(z)


def written_after_a_copy(z, *_):
    before = z[:, 1:].contiguous()
    z[..., 0] = 5
    return ce(before, Y[:, 1:]) + ce(z)


def added_to_a_vector(z, *_):
    total = torch.zeros(V)
    total.add_(z[0, -1])
    return total.square().sum()


def hooked(z, *_):
    z.register_hook(lambda gradient: 2 * gradient)
    return ce(z)


def without_gradient(z, m, h):
    with torch.no_grad():
        teacher = z / 2
    return ce(teacher) + h.sum()


NEED_LOGITS = {
    "soft targets": lambda z, *_: F.cross_entropy(z.view(-1, V), WEIGHTS.view(-1, 1).expand(-1, V)),
    "a tensor as ignore_index": lambda z, *_: ce(z, IDS, ignore_index=IDS[0, 0]),
    "a tensor as smoothing": lambda z, *_: ce(z, label_smoothing=torch.tensor(0.1)),
    "tokens as classes": lambda z, *_: F.cross_entropy(z, IDS[:, :1].expand(3, V) % 6),
    "classes cut in two": lambda z, *_: ce(z.view(3, 6, 2, V // 2), IDS[..., None].expand(3, 6, 2) % 12),
    "picked with the classes second": lambda z, *_: ce(z.transpose(1, 2)[[2, 0]].mT.view(-1, V), Y[[2, 0]]),
    "every other class": lambda z, *_: ce(z[..., ::2], IDS % 12),
    "a bias after the softcap": lambda z, m, _: ce(z.tanh() + m.offset),
    "a trained scale": lambda z, m, _: ce(z * m.offset[0, 0]),
    "a bias by token": lambda z, *_: ce(z + WEIGHTS[..., None]),
    "rounded": lambda z, *_: ce(z.bfloat16().float()),
    "in float64": lambda z, *_: ce(z.double()),
    "log-probabilities of some classes": lambda z, *_: F.nll_loss(
        z.log_softmax(-1)[..., :8].flatten(0, 1), IDS.flatten() % 8
    ),
    "normalised over tokens": lambda z, *_: z.log_softmax(1).gather(-1, IDS[..., None]).sum(),
    "a logit": lambda z, *_: z.gather(-1, IDS[..., None]).sum(),
    "across two heads": lambda z, m, h: ce(torch.cat([z, m.heads[0](h)]), Y.repeat(2, 1)),
    "a custom backward": lambda z, *_: ce(Reversed.apply(z)),
    "written through a view": written_through_a_view,
    "written after a copy": written_after_a_copy,
    "added to a vector": added_to_a_vector,
    "hooked": hooked,
    "scaled without gradient": without_gradient,
    "detached": lambda z, m, h: ce(z.detach()) + h.sum(),
    "in a checkpoint": lambda z, *_: checkpoint(ce, z, use_reentrant=False),
    "in a reentrant checkpoint": lambda z, *_: checkpoint(ce, z, use_reentrant=True),
    "no cross entropy": lambda z, *_: z.square().mean(),
}


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("loss", NEED_LOGITS.values(), ids=NEED_LOGITS)
def test_any_other_use_computes_them(loss, where, tiny):
    (stock, model), compute = tiny, computing(loss, where)
    assert_same_step(trained(model, compute), trained(stock, compute))
    assert "needs the logits" in reason_left(model, FUSED)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_head_inside_a_checkpoint_of_its_own_is_called(reentrant, tiny):
    def compute(model):
        return model(IDS, lambda _, m, h: checkpoint(lambda h: ce(m.heads[0](h)), h, use_reentrant=reentrant))

    assert_same_step(trained(tiny[1], compute), trained(tiny[0], compute))
    assert "checkpoint" in reason_left(tiny[1], FUSED)


def test_a_checkpoint_around_the_model_and_an_offloader(tiny, built_logits):
    def compute(model):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (x.data_ptr(), x)[1], lambda x: x):
            read = model(IDS).logsumexp(-1).mean()
        return read + checkpoint(model, IDS, FUSABLE["softcap"], use_reentrant=False)

    assert_same_step(trained(tiny[1], compute), trained(tiny[0], compute))
    assert len(built_logits) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("loss", ["shifted", "stacked heads", "in place"])
def test_evaluation(mode, loss, tiny, built_logits):
    with mode():
        ours, theirs = (
            m.eval()(IDS, lambda z, m, h: ((FUSABLE | SEVERAL_HEADS)[loss](z, m, h), z)) for m in tiny[::-1]
        )
        assert built_logits == []
        torch.testing.assert_close(ours, theirs)
        assert type(tiny[1](IDS)) is type(tiny[1](IDS, None)) is torch.Tensor


def test_a_step_that_is_given_its_output_writes_it(tiny):
    outputs = torch.zeros(2, 6, 6, V)
    for model, out in zip(tiny, outputs):
        z = model.requires_grad_(False)(IDS)
        torch.cat([z, z], out=out)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
@pytest.mark.parametrize("loss", ["flat", "shifted", "a bias after a scale", "gather"])
def test_dtypes_are_pytorchs(how, loss, tiny, built_logits):
    def compute(model):
        with torch.autocast("cpu", enabled=how == "autocast"):
            return model(IDS, FUSABLE[loss])

    exact = trained(copy.deepcopy(tiny[0]), lambda model: model(IDS, FUSABLE[loss]))
    theirs, ours = (trained(m.bfloat16() if how == "bfloat16" else m, compute) for m in tiny)
    assert built_logits == []
    for name, value in exact.items():
        assert ours[name].dtype == theirs[name].dtype
        assert (ours[name] - value).norm() <= 1.5 * (theirs[name] - value).norm() + 2**-8 * value.norm(), name


@pytest.mark.parametrize(
    "misuse",
    [
        lambda z: z.view(-1, V + 1),
        lambda z: z[:, :-1].view(-1, V),
        lambda z: ce(z, Y[:, 1:]),
        lambda z: ce(z, Y.int()),
        lambda z: ce(z, reduction="most"),
        lambda z: torch.stack([z, z[1:]]),
    ],
)
def test_misuse_raises_what_it_raises_on_real_logits(misuse, tiny):
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        misuse(tiny[0](IDS))
    with pytest.raises(theirs.type):
        misuse(tiny[1](IDS))


def test_a_gradient_through_fused_logits_is_right_and_later_steps_build_them_at_once(tiny):
    def compute(model):
        z = model(IDS)
        return ce(z) + z.logsumexp(-1).square().mean()

    stock, model = tiny
    with pytest.warns(UserWarning, match="also takes a gradient through the logits"):
        assert_same_step(trained(model, compute), trained(stock, compute))
    assert_same_step(trained(model, compute), trained(stock, compute))
    assert type(model(IDS)) is torch.Tensor
    assert "gradient through the logits" in reason_left(model, FUSED)


@pytest.fixture
def fused_losses(monkeypatch):
    calls, loss = [], HeadCall.loss
    monkeypatch.setattr(HeadCall, "loss", lambda self, function: calls.append(None) or loss(self, function))
    return calls


def test_a_loss_in_many_small_pieces_gets_real_logits(tiny, fused_losses):
    def compute(model):
        return sum(map(ce, model(IDS).unbind(1), IDS.T))

    stock, model = tiny
    with pytest.warns(UserWarning, match="many small pieces"):
        assert_same_step(trained(model, compute), trained(stock, compute))
    assert_same_step(trained(model, compute), trained(stock, compute))
    assert len(fused_losses) == 4
    assert "many small pieces" in reason_left(model, FUSED)


SMALL_CALLS = {
    "of the head": lambda model: model(IDS, lambda z, m, h: sum(map(ce, map(m.lm_head, h.unbind(1)), IDS.T))),
    "of the model": lambda model: sum(ce(model(ids[:, None]), ids) for ids in IDS.T),
}


@pytest.mark.parametrize("compute", SMALL_CALLS.values(), ids=SMALL_CALLS)
def test_few_of_many_small_calls_are_put_off(compute, tiny, fused_losses):
    stock, model = tiny
    assert_same_step(trained(model, compute), trained(stock, compute))
    assert len(fused_losses) == 4
    assert "many small pieces" in reason_left(model, FUSED)


def test_small_steps_stay_fused_whoever_keeps_their_logits(tiny, fused_losses):
    kept = []
    for ids in IDS:
        for _ in range(2):
            kept.append(tiny[1](ids[None]))
            ce(kept[-1], ids).backward()
    assert len(fused_losses) == 6


def test_logits_that_were_read_are_freed_before_backward(tiny):
    gc.disable()
    try:
        logits = tiny[1](IDS)
        loss = logits.softmax(-1).square().sum()
        values = weakref.ref(logits.shared.node.values())
        del logits
        assert values() is None
        loss.backward()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "loss", [ce, torch.mean, lambda z: z.view(-1, V + 1)], ids=["fused", "read", "raises"]
)
def test_hidden_states_outlast_neither_backward_nor_an_exception(loss, tiny):
    def inside(z, *_):
        hidden.append(weakref.ref(z.shared.node.lazy.call.operands.tensors[0]))
        return loss(z)

    hidden = []
    gc.disable()
    try:
        with contextlib.suppress(RuntimeError):
            (kept := tiny[1](IDS, inside)).backward()
            assert kept.grad_fn is not None
        assert hidden[0]() is None
    finally:
        gc.enable()


def test_a_loss_after_the_optimizers_step_raises(tiny):
    logits = tiny[1](IDS)[:, 1:]
    tiny[1].lm_head.weight.data += 1
    with pytest.raises(RuntimeError, match="the head's weight has changed since"):
        ce(logits, Y[:, 1:])


def test_a_patched_cross_entropy_runs_once(tiny, monkeypatch):
    stock = F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    assert_same_step(*(trained(m, lambda m: ce(m(IDS))) for m in tiny[::-1]))
    assert "cross_entropy has been replaced" in reason_left(tiny[1], FUSED)


def test_compiled_code_gets_real_logits(tiny):
    stock, model = tiny
    model.compile(backend="eager", fullgraph=True)
    assert_same_step(*(trained(m, lambda m: m(IDS, FUSABLE["flat"])) for m in (model, stock)))
    assert "compiled" in reason_left(model, FUSED)


def test_without_the_switch_and_after_revert_logits_are_real(tiny):
    stock, model = tiny
    assert type(copy.deepcopy(model)(IDS)) is not torch.Tensor
    liger.apply(stock)
    liger.revert(model)
    assert type(stock(IDS)) is type(model(IDS)) is torch.Tensor
    assert [name for m in model.modules() for name in vars(m) if "liger" in name or name == "forward"] == []


def test_a_projection_that_is_as_wide_as_the_vocabulary_by_chance_is_no_head(reference_device):
    model = small("llama", vocab_size=V, head_dim=V // 2, num_hidden_layers=1)
    liger.apply(model, any_loss=True)
    model(IDS, labels=Y).loss.backward()
    assert reason_left(model, FUSED) is reason_left(model, "fusions") is None


def test_a_model_without_a_head_is_told(reference_device):
    (entry,) = liger.apply(nn.Sequential(nn.Embedding(V, 8), nn.Linear(8, 2)), any_loss=True).left
    assert "no Linear that is as wide" in entry.reason


@pytest.mark.parametrize(
    ("task", "family"),
    [
        ("masked", "bert"),
        ("masked", "modernbert"),
        ("seq2seq", "t5"),
        ("seq2seq", "bart"),
        ("speech", "whisper"),
    ],
)
def test_a_family_with_a_loss_of_its_own(task, family, triton_device, built_logits):
    stock = families.tiny(task, family)
    inputs = {
        n: t.to(triton_device) if torch.is_tensor(t) else t for n, t in families.batch_for(stock).items()
    }
    model = copy.deepcopy(stock.to(triton_device))
    report = liger.apply(model, any_loss=True, layer_norm=False, rms_norm=False, rope=False, fusions=False)
    assert FUSED in [entry.op for entry in report.swapped]
    ours, theirs = (trained(m, lambda m: m(**inputs).loss) for m in (model, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)
    assert (built_logits, reason_left(model, FUSED)) == ([], None)
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.fixture
def llamas(reference_device):
    stock, model = pair("llama", num_hidden_layers=1)
    liger.apply(model, any_loss=True, rms_norm=False, rope=False, swiglu=False, fusions=False)
    return stock, model


def with_z_loss(z):
    return ce(z) + z.logsumexp(-1).square().mean()


def test_later_steps_with_labels_build_the_logits_at_once_too(llamas, built_logits):
    def compute(model):
        output = model(IDS, labels=Y)
        return output.loss + with_z_loss(output.logits)

    stock, model = llamas
    with pytest.warns(UserWarning, match="also takes a gradient through the logits"):
        trained(model, compute)
    assert_same_step(trained(model, compute), trained(stock, compute))
    assert "gradient through the logits" in reason_left(model, FUSED)
    with torch.no_grad():
        assert type(model(IDS, labels=Y).logits) is not torch.Tensor
    assert len(built_logits) == 1


def test_a_checkpoints_replay_is_fused_as_its_forward_pass_was(tiny):
    def compute(model):
        return sum(
            checkpoint(model, IDS, lambda z, *_: with_z_loss(z), use_reentrant=False) for _ in range(2)
        )

    with pytest.warns(UserWarning, match="also takes a gradient through the logits"):
        assert_same_step(trained(tiny[1], compute), trained(tiny[0], compute))


def sharpened(loss, z):
    return loss(2 * z.log_softmax(-1))


def checkpointed_then_read(loss, z):
    return checkpoint(loss, z, use_reentrant=False) + z.detach().mean()


@pytest.mark.parametrize("use", [sharpened, checkpointed_then_read])
def test_transformers_loss_on_what_it_cannot_be_fused_with(use, llamas):
    def compute(model):
        return use(lambda z: model.loss_function(z, Y, z.shape[-1]), model(IDS).logits)

    assert_same_step(trained(llamas[1], compute), trained(llamas[0], compute))


# Trainers


def weighted_loss(outputs, labels, num_items_in_batch=None):
    logits, labels = outputs.logits[:, :-1].float(), labels[:, 1:]
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses * (1 + labels % 3)).sum() / num_items_in_batch


def trainers(tmp_path, kind="plain", lora=False, loss=None, **options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = padded_batch("cpu", (9, 4, 7, 5) * 2)
    data = [{name: t[i].tolist() for name, t in rows.items()} for i in range(8)]
    options = {**TRAINING, "gradient_accumulation_steps": 2, "max_steps": 2, "use_cpu": True, **options}
    stock = with_lora(small("llama")) if lora else small("llama")
    for model in (copy.deepcopy(stock), stock):
        if kind == "sft":
            config = SFTConfig(tmp_path, **options, bf16=False)
            given = {"processing_class": tokenizer(), "train_dataset": Dataset.from_list(data)}
            yield SFTTrainer(model, config, compute_loss_func=loss, **given)
        else:
            arguments = transformers.TrainingArguments(tmp_path, **options)
            yield transformers.Trainer(model, arguments, train_dataset=data, compute_loss_func=loss)


@pytest.mark.filterwarnings("ignore:`(compute_loss_func|label_smoothing_factor)` is deprecated")
@pytest.mark.parametrize(("kind", "lora"), [("plain", False), ("plain", True), ("sft", True)])
@pytest.mark.parametrize(
    "options",
    [{"label_smoothing_factor": 0.1}, {"loss": weighted_loss}],
    ids=["smoothing", "compute_loss_func"],
)
def test_a_trainers_own_loss(kind, lora, options, reference_device, tmp_path, built_logits):
    ours, stock = trainers(tmp_path, kind, lora, **options)
    liger.apply(ours)
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)
    assert_same_step(ours.model.state_dict(), stock.model.state_dict())
    assert (built_logits, reason_left(ours, FUSED)) == ([], None)
    liger.revert(ours)
    assert type(ours.label_smoother) is type(stock.label_smoother)


def test_a_trainers_compiled_loss_gets_real_logits(reference_device, tmp_path):
    compiled = torch.compile(ce, backend="eager", fullgraph=True)
    ours, stock = trainers(tmp_path, loss=lambda out, labels, **_: compiled(out.logits, labels), max_steps=1)
    liger.apply(ours)
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)
    assert "calls compiled code" in reason_left(ours, FUSED)


def test_compiled_code_is_found_wherever_a_loss_names_it():
    class Loss(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, z):
            return self.helper(z)

        def helper(self, z):
            return self.inner(z)

    in_place = nn.Tanh()
    in_place.compile(backend="eager")
    compiled = [torch.compile(f, backend="eager") for f in (ce, nn.Tanh())]
    for inner in (*compiled, in_place, ce, torch.compiler.disable(ce), nn.Tanh()):
        for loss in (inner, Loss(inner), functools.partial(map, inner), torch.no_grad()(Loss(inner).helper)):
            assert compiled_loss._calls_compiled_code(loss) == (inner in (*compiled, in_place))


def test_accelerates_upcast_computes_nothing(reference_device, tmp_path, built_logits):
    ours, stock = trainers(tmp_path, label_smoothing_factor=0.1, bf16=True)
    liger.apply(ours)
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-2)
    assert built_logits == []


def test_logits_that_a_trainers_loss_keeps_outlast_the_step(reference_device, tmp_path):
    kept = []

    def loss(outputs, labels, num_items_in_batch):
        kept.append(outputs.logits[:, -1])
        return weighted_loss(outputs, labels, num_items_in_batch)

    ours, stock = trainers(tmp_path, loss=loss)
    liger.apply(ours)
    ours.train(), stock.train()
    torch.testing.assert_close(kept[:4], kept[4:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_bias_in_fp32_is_not_rounded(dtype, tiny):
    bias = 300 + torch.arange(V) / 7
    bias[0] = -1e9

    def compute(model):
        with torch.autocast("cpu", dtype):
            return ce(model(IDS) + bias, Y.masked_fill(Y == 0, 1), label_smoothing=1e-9)

    expected, found = (trained(model, compute) for model in tiny)
    assert reason_left(tiny[1], FUSED) is None
    for name, value in expected.items():
        assert (found[name] - value).norm() < 0.02 * value.norm(), name
