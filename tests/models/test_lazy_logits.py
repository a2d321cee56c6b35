import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import liger
from liger.integrations.head.call import HeadCall
from liger.integrations.head.lazy_logits import LazyLogits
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
    assert_identical(lazy.compute(), real)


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


def test_logits_read_after_the_loss_are_stocks_and_take_a_gradient(device):
    def step(model):
        output = model(**batch(device))
        with torch.no_grad():
            logits = output.logits.clone()
        (output.loss + output.logits.square().mean()).backward()
        return {"logits": logits, **{name: p.grad for name, p in model.named_parameters()}}

    stock, model = pair("gemma2", device)
    liger.apply(model)
    assert_same_step(step(model), step(stock))


@pytest.mark.parametrize("return_dict", [True, False])
def test_logits_that_the_pass_computed_come_out_as_a_tensor(return_dict, reference_device):
    """FSDP and DDP would not see them inside the stand-in."""
    model = small("llama")
    liger.apply(model)
    ours = model.loss_function
    model.loss_function = lambda logits, **rest: ours(logits, **rest) + logits.square().mean()
    assert type(model(**batch("cpu"), return_dict=return_dict)[1]) is torch.Tensor


def test_a_second_call_of_the_head_in_one_pass_gets_a_tensor(reference_device):
    model, x, seen = small("llama"), torch.randn(3, 32), []
    liger.apply(model)
    ours = model.loss_function
    model.loss_function = lambda logits, **rest: seen.append(model.lm_head(x)) or ours(logits, **rest)
    assert type(model(**batch("cpu")).logits) is LazyLogits
    assert type(seen[0]) is torch.Tensor
    assert_identical(seen[0], F.linear(x, model.lm_head.weight))


def test_logits_keep_the_autocast_dtype_of_their_forward_pass(reference_device):
    stock, model = pair("llama")
    liger.apply(model)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (m(**batch("cpu")).logits for m in (model, stock))
    assert_identical(ours.detach(), theirs.detach())


@pytest.mark.parametrize("changed", ["weight", "bias"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_logits_read_after_the_optimizers_step_are_refused(changed, compiled, reference_device):
    def read(logits):
        return logits.argmax(-1)

    model = small("phi")
    liger.apply(model)
    output = model(**batch("cpu"))
    getattr(model.lm_head, changed).data += 0.01
    with pytest.raises(RuntimeError, match="the head's weight has changed since"):
        (torch.compile(read, backend="aot_eager") if compiled else read)(output.logits)


def test_logits_read_after_fsdp_has_freed_the_weight_are_refused(both):
    both[0].call.seal()
    both[0].call.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="FSDP has freed"):
        both[0].argmax(-1)


def test_what_would_lose_a_gradient_is_refused(reference_device):
    model = small("llama")
    liger.apply(model)
    logits = model(**batch("cpu")).logits
    with pytest.raises(RuntimeError, match="would miss the loss's gradient"):
        logits.register_hook(print)
    with pytest.raises(RuntimeError, match=r"Pass it logits\[...\]"):
        checkpoint(
            lambda z, scale: scale * z.sum(), logits, torch.ones((), requires_grad=True), use_reentrant=True
        )
    assert checkpoint(torch.sum, logits[...], use_reentrant=True).requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("return_dict", [True, False])
def test_in_evaluation_they_are_a_tensor_that_is_computed_when_read(mode, return_dict, reference_device):
    stock, model = pair("gemma2", dtype=torch.bfloat16)
    liger.apply(model, rms_norm=False, rope=False, geglu=False)
    with mode():
        logits, expected = (m.eval()(**batch("cpu"), return_dict=return_dict)[1] for m in (model, stock))
    assert isinstance(logits, torch.Tensor)
    assert (logits.shape, logits.dtype, logits.float().dtype) == (
        expected.shape,
        expected.dtype,
        torch.float32,
    )
    assert logits.lazy.tensor is None
    for touch in (
        *(TOUCHES[name] for name in ("an index", "a method", "a function", "a list", "operators")),
        copy.deepcopy,
        lambda z: pickle.loads(pickle.dumps(z)),
        lambda z: z.float(),
    ):
        assert_identical(touch(logits)[...], touch(expected))
    assert logits.tolist() == expected.tolist()
    assert repr(logits) == repr(expected)
