"""The logits of a fused step are the stock model's to every reader, or raise."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import liger
from liger.integrations.head.call import HeadCall
from liger.integrations.head.lazy_logits import LazyLogits
from liger.integrations.head.tensor_logits import TensorLogits
from support.compare import assert_identical
from support.models import assert_same_step, batch, pair, small


@pytest.fixture
def both():
    """Lazy logits and real ones."""
    x, head = torch.randn(2, 3, 8), torch.nn.Linear(8, 5).requires_grad_(False)
    return LazyLogits(HeadCall(x, head)), head(x)


RECORDED = {
    "nothing": lambda z: z,
    "scales": lambda z: 3 * (z / 2).float() * -0.1,
    "moves": lambda z: z.to("cpu", non_blocking=False).to(torch.float32) * 2,
    "a softcap": lambda z: torch.tanh(z / 4.0) * 4.0,
    "a scale and a softcap": lambda z: (z * 0.5 / 4).tanh() * 4,
    "a negative cap": lambda z: z.tanh() * -2,
}


@pytest.mark.parametrize("steps", RECORDED.values(), ids=RECORDED)
def test_recorded_steps_become_a_scale_and_a_softcap(steps, both):
    lazy, real = steps(both[0]), steps(both[1])
    assert (lazy.shape, lazy.size(-1), lazy.dtype, lazy.device) == (real.shape, 5, real.dtype, real.device)
    assert not hasattr(lazy, "placements")
    scale, cap = lazy.scale_and_softcap()
    torch.testing.assert_close(
        both[1] * scale if cap is None else cap * torch.tanh(both[1] * scale / cap), real
    )
    assert_identical(lazy.materialize(), real)


TOUCHES = {
    "an index": lambda z: z[:, :-1],
    "a method": lambda z: z.argmax(-1),
    "a function": lambda z: F.log_softmax(z, dim=-1),
    "a list": lambda z: torch.cat([z, z]),
    "a keyword": lambda z: torch.add(torch.ones(5), other=z),
    "operators": lambda z: (1 - z) + z**2 + (z > 0) - (-z) + 1 / z,
    "a tensor as a factor": lambda z: torch.arange(5) * (z * torch.arange(5)),
    "itself as a factor": lambda z: z * z,
    "a factor of zero": lambda z: z * 0,
}


@pytest.mark.parametrize("touch", TOUCHES.values(), ids=TOUCHES)
def test_anything_else_gets_real_logits(touch, both):
    assert_identical(touch(both[0]), touch(both[1]))


def test_changes_in_place_reach_every_name(both):
    for logits in both:
        alias = logits.float()
        alias /= 2
        alias *= 3
    assert both[0].scale_and_softcap() == (1.5, None)
    for logits in both:
        alias = logits
        alias += 1
        logits *= torch.arange(5)
    assert_identical(both[0][...], both[1])


def test_what_the_head_cannot_express_is_not_fused(both):
    lazy, real = both
    assert lazy.tanh().tanh().scale_and_softcap() is None
    lazy[..., 0] = real[..., 0] = -1e9
    assert lazy.scale_and_softcap() is None
    assert_identical(lazy * 2, real * 2)


def test_a_step_in_another_grad_mode_is_not_recorded():
    lazy = LazyLogits(HeadCall(torch.randn(3, 8), torch.nn.Linear(8, 5)))
    with torch.no_grad():
        assert not (lazy / 2).requires_grad
    assert (lazy / 2).requires_grad


# Whole models

trains_on_logits = pytest.mark.filterwarnings("ignore:liger. a gradient passes the logits")

#: They leave an eager pass as a `Tensor`, and a compiled one or an engine's as the bare stand-in.
each_form = pytest.mark.parametrize("form", [TensorLogits, LazyLogits], ids=["tensor", "stand-in"])


@pytest.fixture
def models(reference_device, monkeypatch):
    """A stock model and ours, which differ only in the head."""

    def make(form=TensorLogits, family="gemma2", **changes):
        if form is LazyLogits:
            monkeypatch.setattr("liger.integrations.head.causal_pass.as_tensor", lambda lazy: lazy)
        stock, model = pair(family, num_hidden_layers=1, **changes)
        liger.apply(model, rms_norm=False, layer_norm=False, rope=False, swiglu=False, geglu=False)
        return stock, model

    return make


def trained_with(model, extra):
    output = model(**batch(model.device))
    loss = output.loss + extra(output.logits)
    loss.backward()
    return {"loss": loss.detach(), **{n: p.grad for n, p in model.named_parameters() if p.grad is not None}}


def z_loss(logits):
    return logits.logsumexp(-1).square().mean()


def against_a_frozen_copy(logits):
    with torch.no_grad():
        teacher = logits / 2
    return F.kl_div(logits.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def first_read_under(mode):
    def loss(logits):
        with mode():
            logits.argmax(-1)
        return z_loss(logits)

    return loss


def in_a_selective_checkpoint(logits):
    def loss(z):
        return z_loss(z[0] @ z[1].T)

    saved = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(loss, logits, use_reentrant=False, context_fn=saved)


def changed_in_place(logits):
    before = logits * 1
    with torch.no_grad():
        logits /= 2
    logits[:, 0] *= 3
    logits.sub_(before.detach())
    return z_loss(logits) + before.mean()


def differentiated_twice(logits):
    z_loss(logits).backward(retain_graph=True)
    return logits.square().mean()


READERS = {
    "a z-loss": z_loss,
    "a copy under no_grad": against_a_frozen_copy,
    "first under no_grad": first_read_under(torch.no_grad),
    "first under inference_mode": first_read_under(torch.inference_mode),
    "first under autocast": first_read_under(lambda: torch.autocast("cpu", torch.bfloat16)),
    "first in a checkpoint": lambda z: checkpoint(z_loss, z, use_reentrant=False) + z.mean(),
    "first in a selective checkpoint": in_a_selective_checkpoint,
    "detached": lambda z: (z.detach() * z.data * z).mean(),
    "changed in place": changed_in_place,
    "two backward passes": differentiated_twice,
}


@each_form
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@trains_on_logits
def test_a_loss_on_the_logits_has_the_stock_gradients(reader, form, models):
    stock, model = models(form, final_logit_softcapping=4.0)
    assert type(model(**batch("cpu")).logits) is form
    assert_same_step(trained_with(model, reader), trained_with(stock, reader))


@pytest.mark.parametrize(
    "name", ["a copy under no_grad", "first under inference_mode", "first in a checkpoint"]
)
@trains_on_logits
def test_the_same_on_the_kernels(name, triton_device, launches):
    stock, model = pair("llama", triton_device, num_hidden_layers=1)
    liger.apply(model, rms_norm=False, rope=False, swiglu=False)
    assert_same_step(trained_with(model, READERS[name]), trained_with(stock, READERS[name]))
    assert launches["cross_entropy._statistics"] == 1


@pytest.mark.parametrize(
    "name", ["a copy under no_grad", pytest.param("first under inference_mode", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("compiled", ["the model", "the reader"])
@trains_on_logits
def test_the_same_under_the_compiler(name, compiled, models):
    stock, model = models(family="llama")
    reader = READERS[name]
    if compiled == "the model":
        model.compile(backend="aot_eager", fullgraph=True)
    else:
        reader = torch.compile(reader, backend="aot_eager")
    assert_same_step(trained_with(model, reader), trained_with(stock, READERS[name]))


@each_form
@trains_on_logits
def test_a_head_that_was_frozen_in_the_pass_gets_no_gradient(form, models):
    results = []
    for model in models(form, "llama"):
        model.lm_head.requires_grad_(False)
        results.append(trained_with(model, lambda z, m=model: m.lm_head.requires_grad_() and z_loss(z)))
    assert "lm_head.weight" not in results[0]
    assert_same_step(*results)


@each_form
def test_training_on_them_warns_once_and_reading_them_does_not(form, models, recwarn):
    model = models(form)[1]
    trained_with(model, lambda logits: logits.detach().mean() + (logits.argmax(-1) == 3).sum())
    assert not recwarn
    for _ in range(2):
        trained_with(model, z_loss)
    assert ["six GEMMs for the stock three" in str(warning.message) for warning in recwarn] == [True]


@trains_on_logits
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_they_go_into_an_autograd_function(models):
    def reentrant(logits):
        return checkpoint(z_loss, logits, use_reentrant=True)

    stock, model = models()
    assert_same_step(trained_with(model, reentrant), trained_with(stock, reentrant))
    with pytest.raises(RuntimeError, match=r"Pass it logits\[...\]"):
        trained_with(models(LazyLogits)[1], reentrant)


@each_form
def test_what_would_miss_the_losss_gradient_is_refused(form, models):
    output = models(form)[1](**batch("cpu"))
    with pytest.raises(RuntimeError, match="register_hook would miss the loss's gradient"):
        output.logits.register_hook(print)
    with pytest.raises(RuntimeError, match="retain_grad would miss the loss's gradient"):
        output.logits.retain_grad()
    if form is TensorLogits:
        with pytest.raises(RuntimeError, match="grad would miss the loss's gradient"):
            torch.autograd.grad(output.loss + z_loss(output.logits), output.logits)


@pytest.mark.parametrize("return_dict", [True, False])
def test_logits_that_the_pass_computed_come_out_as_a_tensor(return_dict, reference_device):
    """FSDP and DDP would not see them inside the stand-in."""
    model = small("llama")
    liger.apply(model)
    ours = model.loss_function
    model.loss_function = lambda logits, **rest: ours(logits, **rest) + logits.square().mean()
    output = model(**batch("cpu"), return_dict=return_dict)
    assert type(output[1]) is torch.Tensor
    with pytest.warns(UserWarning, match="a gradient passes the logits"):
        output[0].backward()


def test_a_second_call_of_the_head_in_one_pass_gets_a_tensor(reference_device):
    model, x, seen = small("llama"), torch.randn(3, 32), []
    liger.apply(model)
    ours = model.loss_function
    model.loss_function = lambda logits, **rest: seen.append(model.lm_head(x)) or ours(logits, **rest)
    assert type(model(**batch("cpu")).logits) is TensorLogits
    assert type(seen[0]) is torch.Tensor
    assert_identical(seen[0], F.linear(x, model.lm_head.weight))


@each_form
def test_logits_keep_the_autocast_dtype_of_their_forward_pass(form, models):
    with torch.autocast("cpu", torch.bfloat16):
        theirs, ours = (m(**batch("cpu")).logits for m in models(form, "llama"))
    assert_identical(ours.detach(), theirs.detach())


# Late reads

CHANGES = {
    "the weight": lambda head, hidden: head.weight.data.add_(0.01),
    "the bias": lambda head, hidden: head.bias.data[7].add_(0.01),
    "some columns": lambda head, hidden: head.weight.data[:, 3:5].mul_(2),
    "one row": lambda head, hidden: head.weight.data[7].mul_(2),
    "one element": lambda head, hidden: head.weight.detach()[7, 3].add_(1),
    "the hidden state": lambda head, hidden: hidden.detach().mul_(2),
    "one token": lambda head, hidden: hidden.data[1, 3].zero_(),
}


@each_form
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_first_read_after_a_change_is_refused(change, form, models):
    model = models(form, "phi")[1]
    output = model(**batch("cpu"), output_hidden_states=True)
    change(model.lm_head, output.hidden_states[-1])
    with pytest.raises(RuntimeError, match=r"the head's (weight|input) has changed since"):
        output.logits.argmax(-1)
    with pytest.raises(RuntimeError, match=r"the head's (weight|input) has changed since"):
        model.loss_function(output.logits, batch("cpu")["labels"], 96)


@each_form
def test_a_compiled_first_read_after_a_change_is_refused(form, models):
    model = models(form, "llama")[1]
    output = model(**batch("cpu"))
    model.lm_head.weight.data += 0.01
    with pytest.raises(RuntimeError, match="the head's weight has changed since"):
        torch.compile(lambda logits: logits.argmax(-1), backend="aot_eager")(output.logits)


@each_form
@pytest.mark.parametrize(
    "take", [lambda z: z.float(), lambda z: z / 2, lambda z: z.clone(), lambda z: z.detach()]
)
def test_a_copy_is_taken_when_it_is_asked_for(take, form, models):
    copies = []
    for model in models(form, dtype=torch.bfloat16):
        copies.append(take(model(**batch("cpu")).logits))
        model.lm_head.weight.data += 1
    assert_identical(copies[0].detach(), copies[1].detach())


@each_form
def test_a_second_loss_before_the_optimizers_step_is_fused_too(form, models, built_logits):
    def step(model):
        return trained_with(model, lambda z: model.loss_function(z, batch("cpu")["labels"].flip(1), 96))

    assert_same_step(*map(step, models(form)))
    assert not built_logits


def test_a_change_between_the_head_and_the_loss_is_refused(models):
    model, seen = models(family="llama")[1], []
    model.lm_head.register_forward_pre_hook(lambda head, args: seen.append(args[0]))
    ours = model.loss_function
    model.loss_function = lambda **arguments: (seen[0].mul_(2), ours(**arguments))[1]
    with pytest.raises(RuntimeError, match="the head's input has changed since"):
        model(**batch("cpu"))


@pytest.mark.parametrize("move", ["dtype", pytest.param("device", marks=pytest.mark.gpu)])
@each_form
def test_a_read_after_the_model_has_moved(move, form, models):
    device, outputs = "cuda" if move == "device" else "cpu", []
    for model in models(form):
        outputs.append(model.to(device)(**batch(device)).logits)
        model.to("cpu" if move == "device" else torch.bfloat16)
    if form is TensorLogits:
        torch.testing.assert_close(outputs[1], outputs[0])
    else:
        with pytest.raises(RuntimeError, match="the head has been moved, cast or resized since"):
            outputs[1].argmax(-1)


def test_logits_read_after_fsdp_has_freed_the_weight_are_refused(both):
    both[0].call.end_forward()
    both[0].call.engine = "FSDP"
    both[0].call.operands.tensors[1].untyped_storage().resize_(0)
    for read in (torch.sum, torch.compile(lambda logits: logits.sum(), backend="aot_eager")):
        with pytest.raises(RuntimeError, match="FSDP has freed"):
            read(both[0])


# As tensors

each_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


def uses_of_a_tensor():
    from accelerate import PartialState
    from accelerate.utils import gather, pad_across_processes
    from transformers.trainer_pt_utils import nested_concat, nested_detach

    PartialState(cpu=not torch.cuda.is_available())
    return [
        *(touch for name, touch in TOUCHES.items() if name not in ("a keyword", "a tensor as a factor")),
        lambda z: gather(pad_across_processes(z, dim=1)),
        lambda z: nested_concat(z, z[:, :2]),
        nested_detach,
        lambda z: copy.deepcopy(z) if not z.requires_grad else copy.copy(z),
        lambda z: pickle.loads(pickle.dumps(z)),
        lambda z: torch.tensor(z.tolist()),
        lambda z: torch.from_numpy(z.numpy(force=True)),
        lambda z: torch.from_dlpack(z.detach() if z.requires_grad else z),
        lambda z: torch.tensor(z.data_ptr() == z.view(-1).data_ptr() != 0),
        lambda z: z.double(),
        lambda z: torch.zeros(z.shape).copy_(z),
    ]


@each_mode
def test_they_serve_wherever_a_tensor_does(mode, models):
    stock, model = models()
    for use in uses_of_a_tensor():
        with mode():
            expected, logits = (m.eval()(**batch("cpu")).logits for m in (stock, model))
        assert type(logits) is TensorLogits
        ours, theirs = use(logits), use(expected)
        assert ours.requires_grad == theirs.requires_grad
        assert_identical(ours.detach(), theirs.detach())
    assert repr(logits)[:200] == repr(expected)[:200]


@each_mode
def test_what_needs_their_own_memory_is_refused(mode, models):
    with mode():
        logits = models()[1].eval()(**batch("cpu")).logits
        with pytest.raises(RuntimeError, match=r"have no memory of their own. Pass logits\[...\]"):
            torch.utils.dlpack.to_dlpack(logits)
        with pytest.raises(RuntimeError, match="have no memory of their own"):
            logits.data = torch.zeros(logits.shape)
        with pytest.raises(RuntimeError, match=r"cannot reshape .* logits\[...\]"):
            logits.transpose_(0, 1)
        assert_identical(torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits[...])), logits.detach())


@each_mode
@pytest.mark.parametrize("return_dict", [True, False])
def test_asking_about_them_and_accelerates_conversions_compute_nothing(
    mode, return_dict, models, built_logits
):
    from accelerate.utils import convert_to_fp32, send_to_device

    with mode():
        expected, logits = (
            send_to_device(convert_to_fp32(m.eval()(**batch("cpu"), return_dict=return_dict)), "cpu")[1]
            for m in models(dtype=torch.bfloat16)
        )
    for name in ("shape", "dtype", "device", "requires_grad", "ndim"):
        assert getattr(logits, name) == getattr(expected, name)
    assert not built_logits
    assert_identical(logits.detach(), expected.detach())


@trains_on_logits
def test_ddps_copy_of_every_output_computes_nothing(models, mesh, built_logits):
    stock, model = models()
    ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    ddp(**batch("cpu")).loss.backward()
    assert not built_logits
    model.zero_grad()
    for m in (stock, ddp):
        z_loss(m(**batch("cpu")).logits).backward()
    assert_same_step(*({name: p.grad for name, p in m.named_parameters()} for m in (model, stock)))
