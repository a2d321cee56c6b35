"""Bad arguments raise before any launch, and the error names the argument."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial

from support.compare import is_float
from support.table import OPS, every_public_op


@pytest.fixture(autouse=True)
def _nothing_is_launched(launches):
    yield
    assert not launches


SPOILED = {
    "integer": (lambda t: t.long(), TypeError, "has dtype torch.int64"),
    "list": (lambda t: t.tolist(), TypeError, "is a list"),
    "device": (lambda t: t.to("meta"), ValueError, "is on meta"),
}


@every_public_op
@pytest.mark.parametrize(("spoil", "error", "words"), SPOILED.values(), ids=SPOILED)
def test_each_tensor_is_checked(op, spoil, error, words, triton_device):
    inputs = op.inputs(triton_device)
    names = [name for name, t in inputs.items() if is_float(t)]
    for name in names if len(names) > 1 or error is TypeError else ():  # labels follow a lone tensor's device
        with pytest.raises(error, match=f"{name} {words}"):
            op.ours(**{**inputs, name: spoil(inputs[name])})


#: The inputs whose last dimension is free, although it is not the width.
ANY_LENGTH = (("embedding", "indices"), ("log_probs_at", "ids"))


@every_public_op
def test_shapes_that_disagree(op, triton_device):
    inputs, narrower = op.inputs(triton_device, width=48), op.inputs("cpu", width=46)
    follow_width = [name for name, t in inputs.items() if t.shape != narrower[name].shape]
    for name, t in inputs.items():
        if follow_width == [name] or (op.function, name) in ANY_LENGTH:  # no other input can disagree with it
            continue
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            op.ours(**{**inputs, name: t[..., :-2]})


@every_public_op
def test_an_unknown_option(op, triton_device):
    with pytest.raises(TypeError, match="in_place"):
        op.ours(**op.inputs(triton_device), in_place=True)


@every_public_op
def test_a_sharded_tensor_is_refused_by_its_placement(op, mesh):
    inputs = op.inputs("cpu")
    for name, t in inputs.items():
        # Alone and partial, it is of no form that an op takes. `tests/distributed` has those that are.
        with pytest.raises(TypeError, match=rf"{name} is a DTensor with placements \(Partial\(sum\),\)"):
            op.ours(**{**inputs, name: DTensor.from_local(t, mesh, [Partial()])})


CASES = [
    ("rms_norm", {"casting_mode": "olmo"}, ValueError, "casting_mode is 'olmo', expected one of 'llama'"),
    ("rms_norm", {"eps": -1.0}, ValueError, "eps is -1.0"),
    ("rms_norm", {"eps": None}, TypeError, "eps is a NoneType"),
    ("rms_norm", {"x": lambda t: t[0, 0, 0]}, ValueError, "x has no dimensions"),
    (
        "swiglu",
        {"up": torch.Tensor.float},
        TypeError,
        "up has dtype torch.float32 but gate has torch.bfloat16",
    ),
    ("experts", {"activation": "relu"}, ValueError, "activation is 'relu'"),
    ("experts", {"layout": "ungated", "lift": 1.0}, ValueError, "layout is 'ungated', which has none"),
    ("experts", {"up_weight": torch.Tensor.float}, TypeError, "up_weight has dtype torch.float32 but x"),
    ("group_norm", {"num_groups": 4}, ValueError, r"x has shape .*, expected \(batch, a multiple of 4"),
    ("softmax", {"dim": 3}, ValueError, "dim is 3, expected a number from -3 to 2"),
    ("cross_entropy_tvd", {"teacher_logits": torch.Tensor.requires_grad_}, RuntimeError, "teacher is frozen"),
    ("head_per_token", {"skip_ignored": "yes"}, ValueError, "skip_ignored is 'yes'"),
    ("embedding", {"padding_idx": 7}, ValueError, "padding_idx is 7, expected a row from -7 to 6"),
    ("embedding", {"indices": torch.Tensor.float}, TypeError, "indices has dtype torch.float32"),
    ("embedding", {"weight": lambda t: t[0]}, ValueError, r"weight has shape \(48,\), expected \(rows"),
    ("geglu", {"approximate": "erf"}, ValueError, "approximate is 'erf'"),
    ("rope", {"sin": torch.Tensor.float}, TypeError, "sin has dtype torch.float32 but cos"),
    ("rope", {"unsqueeze_dim": 2}, ValueError, "unsqueeze_dim=2 does not broadcast to the shape of q"),
    ("rope", {"unsqueeze_dim": 3}, ValueError, "unsqueeze_dim points at 3"),
    ("rope", {"half_width": True}, ValueError, "cos rotates 96 features but q has 48"),
    ("rope", {"cos": lambda t: t[..., 1:], "sin": lambda t: t[..., 1:]}, ValueError, "cos has 47 columns"),
    ("cross_entropy", {"target": torch.Tensor.float}, TypeError, "target has dtype torch.float32"),
    ("cross_entropy", {"logits": lambda t: t[..., :0]}, ValueError, r"logits has shape \(2, 5, 0\)"),
    ("kl_div", {"reduction": "max"}, ValueError, "reduction is 'max'"),
    ("kl_div", {"eps": -1}, ValueError, "eps is -1"),
    ("tvd", {"labels": torch.Tensor.bool}, TypeError, "labels has dtype torch.bool"),
    ("jsd", {"beta": 1.5}, ValueError, "beta is 1.5, expected a number from 0 to 1"),
    ("linear_jsd", {"beta": -0.1}, ValueError, "beta is -0.1"),
    ("linear_jsd", {"temperature": 0}, ValueError, "temperature is 0.0"),
    ("linear_jsd", {"teacher_softcap": -1}, ValueError, "teacher_softcap is -1.0"),
    ("linear_jsd", {"scratch_bytes": 1000}, ValueError, "scratch_bytes is 1000, expected at least 1280"),
    ("linear_kl_div", {"teacher_x": lambda t: t[:1]}, ValueError, r"teacher_x has shape \(1, 5, 24\)"),
    ("linear_kl_div", {"weight": lambda t: t[1:], "bias": None}, ValueError, "teacher_weight has 300 rows"),
    *(
        (
            "linear_kl_div",
            {name: torch.Tensor.requires_grad_},
            RuntimeError,
            f"{name} requires a .* detach it",
        )
        for name in ("teacher_x", "teacher_weight", "teacher_bias")
    ),
    ("token_logp", {"stats": ["kl"]}, ValueError, "an entry of stats is 'kl', expected one of 'logp'"),
    ("token_logp", {"skip_ignored": "yes"}, ValueError, "skip_ignored is 'yes', expected"),
    ("log_probs_at", {"ids": torch.Tensor.float}, TypeError, "ids has dtype torch.float32"),
    ("log_probs_at", {"ids": lambda t: t[..., :0]}, ValueError, r"ids has shape \(2, 5, 0\)"),
    ("log_probs_at", {"ids": lambda t: t[..., 0]}, ValueError, r"ids has shape \(2, 5\)"),
    ("topk_kl_div", {"renormalize": True}, ValueError, "renormalize and tail are both True"),
    ("topk_kl_div", {"teacher_logp": torch.Tensor.requires_grad_}, RuntimeError, "teacher_logp requires a"),
    ("token_logp", {"temperature": 0}, ValueError, "temperature is 0.0"),
    ("head", {"weight": torch.Tensor.float}, TypeError, "weight has dtype torch.float32 but x"),
    ("head", {"bias": torch.Tensor.half}, TypeError, "bias has dtype torch.float16 but x"),
    (
        "head",
        {"weight": lambda t: t[0]},
        ValueError,
        r"weight has shape \(48,\), expected \(vocabulary, hidden",
    ),
    ("head", {"target": torch.Tensor.float}, TypeError, "target has dtype torch.float32, expected integer"),
    ("head", {"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
    ("head", {"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
    ("head", {"z_loss": -1}, ValueError, "z_loss is -1"),
    ("head", {"softcap": 0}, ValueError, "softcap is 0.0"),
    ("head", {"logit_scale": float("nan")}, ValueError, "logit_scale is nan"),
    ("head", {"logit_scale": torch.ones(())}, TypeError, "logit_scale is a Tensor"),
    ("head", {"ignore_index": None}, TypeError, "ignore_index is a NoneType"),
    ("head", {"accum_dtype": torch.int32}, ValueError, "accum_dtype is torch.int32"),
    ("head", {"scratch_bytes": 100}, ValueError, "scratch_bytes is 100, expected at least 640"),
    (
        "head",
        {"class_weight": torch.ones(3)},
        ValueError,
        r"class_weight has shape \(3,\), expected \(300,\)",
    ),
    (
        "head",
        {"class_weight": torch.ones(300, requires_grad=True)},
        ValueError,
        "class_weight requires a grad",
    ),
    (
        "head",
        {"token_weight": torch.ones(10)},
        ValueError,
        r"token_weight has shape \(10,\), expected \(2, 5\)",
    ),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), CASES, ids=[case[3][:24] for case in CASES])
def test_a_bad_value(op, changes, error, message, triton_device):
    inputs = OPS[op].inputs(triton_device)
    for name, change in changes.items():
        value = change(inputs[name]) if callable(change) else change
        inputs[name] = value.to(triton_device) if isinstance(value, torch.Tensor) else value
    with pytest.raises(error, match=message):
        OPS[op].ours(**inputs)
