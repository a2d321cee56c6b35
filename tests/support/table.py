"""Every op, with its formula and its inputs. A row of `OPS` puts an op through the whole fault suite.

The suite passes everything by keyword, so the op and its function in `formulas.py` need the same argument
names. It also goes by these conventions:

- A row's `make(leading, width)` returns the op's tensors by name, on the CPU, with floats in fp32. The first
  is the activation, usually `x`, of shape (*leading, width). Give a scalar parameter the shape (1,).
- Every float tensor is differentiated, unless `takes_gradient` in `compare.py` excludes its name.
- A row with `eps` among its options is also run with eps = 0.
- `tests/faults/test_properties.py` draws values for the options that its `OPTIONS` names, and sometimes
  leaves out a tensor whose default is None.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from liger import functional, nn
from support import formulas, fused, objectives
from support.compare import assert_right, is_float

DTYPES = [pytest.param(getattr(torch, name), id=name) for name in ("float32", "bfloat16", "float16")]


def norm_inputs(leading, width):
    return {"x": torch.randn(*leading, width), "weight": torch.randn(width)}


def layer_norm_inputs(leading, width):
    return {**norm_inputs(leading, width), "bias": torch.randn(width)}


def add_norm_inputs(leading, width):
    return {**norm_inputs(leading, width), "residual": torch.randn(*leading, width)}


def glu_inputs(leading, width):
    return {"gate": 2 * torch.randn(*leading, width), "up": torch.randn(*leading, width)}


def rope_inputs(leading, width):
    """Heads come before the last leading dimension, as in transformers. The halves of a table differ."""
    *batch, length = leading or (1,)
    width += width % 2
    return {
        "q": torch.randn(*batch, 3, length, width),
        "k": torch.randn(*batch, 1, length, width),
        "cos": torch.randn(*batch, length, width).cos(),
        "sin": torch.randn(*batch, length, width).sin(),
    }


def norm_rope_inputs(leading, width):
    """Four dimensions, which the fused kernel takes, unless there are more."""
    inputs = rope_inputs((1, 1, *leading)[-max(2, len(leading)) :], width)
    tables = {f"fixed_{name}": inputs.pop(name) for name in ("cos", "sin")}
    return {**inputs, **tables, **{f"{x}_weight": torch.randn(inputs[x].shape[-1]) for x in "qk"}}


def labels_for(leading, vocabulary):
    labels = torch.randint(vocabulary, leading)
    labels.view(-1)[2::5] = -100
    return labels


def linear_inputs(leading, width, vocabulary, side=""):
    return {
        f"{side}x": torch.randn(*leading, width),
        f"{side}weight": 2 * torch.randn(vocabulary, width) / max(width, 1) ** 0.5,
        f"{side}bias": torch.randn(vocabulary),
    }


def default_vocabulary(width):
    """More than one tile of the head's GEMM, unless that would make the weight large."""
    return 300 if width < 10_000 else 20


def head_inputs(leading, width, vocabulary=None):
    vocabulary = vocabulary or default_vocabulary(width)
    return {**linear_inputs(leading, width, vocabulary), "target": labels_for(leading, vocabulary)}


def with_low_rank(inputs, rank=16):
    leading, vocabulary = inputs["x"].shape[:-1], len(inputs["weight"])
    term = {"low_x": torch.randn(*leading, rank), "low_weight": torch.randn(vocabulary, rank) / rank**0.5}
    return {**inputs, **term}


def adapted_inputs(leading, width, vocabulary=None):
    """Only a vocabulary that is a multiple of 16 gets dS and dB from one kernel."""
    return with_low_rank(head_inputs(leading, width, vocabulary or default_vocabulary(width) // 16 * 16))


def distillation_inputs(leading, width, vocabulary=None):
    vocabulary = vocabulary or default_vocabulary(width)
    student, teacher = (
        linear_inputs(leading, width, vocabulary),
        linear_inputs(leading, 24, vocabulary, "teacher_"),
    )
    return {**student, **teacher, "labels": labels_for(leading, vocabulary)}


def ids_inputs(leading, width, vocabulary=None):
    """Six ids a token. One repeats, some are padding, and some tokens have nothing else."""
    vocabulary = vocabulary or default_vocabulary(width)
    ids = torch.randint(vocabulary, (*leading, 6))
    ids[..., 3] = ids[..., 1]
    ids.view(-1)[4::7], ids.view(-1, 6)[3::7] = -100, -100
    return {**linear_inputs(leading, width, vocabulary), "ids": ids}


def topk_inputs(leading, width, vocabulary=None):
    inputs = ids_inputs(leading, width, vocabulary)
    teacher = {"teacher_logp": log_probabilities(leading, 6), "labels": labels_for(leading, 2)}
    return {**inputs, **teacher}


def logits_inputs(leading, width):
    return {"logits": 2 * torch.randn(*leading, width), "target": labels_for(leading, width)}


def log_probabilities(leading, width):
    """They sum to a little under 1, so that even a single column has something to compare."""
    return torch.randn(*leading, width + 1).log_softmax(-1)[..., 1:].clamp(min=-14).contiguous()


def kl_inputs(leading, width):
    return {"input": log_probabilities(leading, width), "target": log_probabilities(leading, width).exp()}


def log_kl_inputs(leading, width):
    return {"input": log_probabilities(leading, width), "target": log_probabilities(leading, width)}


def tvd_inputs(leading, width):
    p, q = (log_probabilities(leading, width).exp() for _ in range(2))
    return {"p": p, "q": q, "labels": labels_for(leading, width)}


def jsd_inputs(leading, width):
    student, teacher = (log_probabilities(leading, width) for _ in range(2))
    return {"log_student": student, "log_teacher": teacher, "labels": labels_for(leading, width)}


def row_inputs(leading, width):
    return {"x": torch.randn(*leading, width)}


def group_norm_inputs(leading, width):
    """Six channels, each of that width."""
    batch, *rest = leading or (1,)
    return {"x": torch.randn(batch, 6, *rest, width), "weight": torch.randn(6), "bias": torch.randn(6)}


def modulated_inputs(leading, width):
    """A scale and a shift for each sequence."""
    shape = (*leading[:1], *[1] * (len(leading) - 1), width)
    return {**norm_inputs(leading, width), "scale": torch.randn(shape), "shift": torch.randn(shape)}


def poly_norm_inputs(leading, width):
    return {**row_inputs(leading, width), "weight": torch.randn(3), "bias": torch.randn(1)}


def dyt_inputs(leading, width):
    return {**layer_norm_inputs(leading, width), "alpha": torch.tensor([0.7])}


def two_sided_inputs(leading, width):
    return {**logits_inputs(leading, width), "teacher_logits": 2 * torch.randn(*leading, width)}


def experts_inputs(leading, width, experts=3, inner=8, choices=2):
    return {
        **row_inputs(leading, width),
        "index": torch.rand(*leading, experts).topk(choices).indices,
        "weights": torch.rand(*leading, choices),
        "up_weight": torch.randn(experts, 2 * inner, width) / width**0.5,
        "down_weight": torch.randn(experts, width, inner) / inner**0.5,
        "up_bias": torch.randn(experts, 2 * inner),
        "down_bias": torch.randn(experts, width),
    }


def adapted_experts_inputs(leading, width, experts=3, inner=8, rank=6):
    return {
        **experts_inputs(leading, width, experts, inner),
        "up_a": torch.randn(experts, rank, width) / width**0.5,
        "up_b": torch.randn(experts, 2 * inner, rank) / rank,
        "down_a": torch.randn(experts, rank, inner) / inner**0.5,
        "down_b": torch.randn(experts, width, rank) / rank,
    }


def mirrored(x):
    """A layer that rounds nothing, so that Inductor keeps its bits."""
    return x.flip(-1)


def hyper_inputs(leading, width, streams=3):
    logits = streams * (streams + 2)
    return {
        "x": torch.randn(*leading, streams, width),
        "phi": torch.randn(streams * width, logits) / (streams * width) ** 0.5,
        "bias": torch.randn(logits),
        "scales": torch.tensor([0.5, 1.0, 1.5]),
    }


def depth_inputs(leading, width, count=3):
    query = torch.randn(width) / width**0.5
    return {"sources": torch.randn(count, *leading, width), "query": query, "weight": torch.randn(width)}


def embedding_inputs(leading, width):
    """Some rows are read twice and some never. The first token reads the first row."""
    rows = 2 + math.prod(leading) // 2
    indices = torch.randint(rows, leading)
    indices.view(-1)[:1] = 0
    return {"weight": torch.randn(rows, width), "indices": indices}


def scores_inputs(leading, width):
    """The last leading dimension is the length."""
    length = leading[-1]
    scores = torch.randn(math.prod(leading[:-1]), 4, length, length)
    return {"scores": scores, "weight": torch.randn(6, 2, 3, 3), "bias": torch.randn(6)}


def attention_inputs(leading, width):
    return {name: torch.randn(2, *leading, width) for name in ("query", "key", "value")}


def to(inputs, device, dtype):
    return {name: t.to(device, dtype if is_float(t) else None) for name, t in inputs.items()}


def floats_of(function):
    """`function`, without a `TokenStats`' flag and the fields that were not asked for."""

    def call(*args, **inputs):
        result = function(*args, **inputs)
        return tuple(filter(is_float, result)) if hasattr(result, "is_top1") else result

    return call


class Op(NamedTuple):
    function: str  # its name in `liger.functional` or in `fused`, and in `formulas`
    options: dict  # the arguments that are not tensors
    make: Callable  # (leading, width) -> the tensors
    kernels: set  # "folder.kernel", or `both(formula)`: launched in forward and backward, in every dtype
    keeps_output: bool = False  # for its backward
    wraps: str = ""  # the function that its errors name, if that is another

    @property
    def bare(self):
        return getattr(functional if self.function in functional.__all__ else fused, self.function)

    @property
    def ours(self):
        return floats_of(partial(self.bare, **self.options))

    @property
    def formula(self):
        return floats_of(partial(getattr(formulas, self.function), **self.options))

    def inputs(self, device, dtype=torch.bfloat16, leading=(2, 5), width=48):
        return to(self.make(leading, width), device, dtype)

    def check(self, inputs, **options):
        return assert_right(self.ours, self.formula, inputs, **options)


class Objective(Op):
    """A module of `liger.nn` over `token_stats`, for (sequences, tokens) alone. Its metrics are left out."""

    @property
    def ours(self):
        module = objectives.through_module(self.function, **self.options)
        return lambda **inputs: module(**inputs)[0]

    @property
    def formula(self):
        return partial(getattr(objectives, self.function), **self.options)


def objective(name, **options):
    return Objective(name, options, partial(objectives.inputs_for, name), {"scale._scale_rows"})


def both(formula):
    """The launches of the row kernel with the Triton formula `_{formula}`."""
    return {f"{formula}._forward", f"{formula}._backward"}


NORM = {*both("norm"), "tiles._sum_rows"}
ON_LOGITS = {"cross_entropy._statistics", "cross_entropy._gradient"}
RAGGED = {"gemm._grouped_gemm", "gemm._grouped_outer"}
DIVERGENCE, DISTIL = {"divergence._divergence"}, {"linear_divergence._distil"}
DISTIL_OPTIONS = {"beta": 0.3, "temperature": 2.0, "softcap": 5.0, "teacher_logit_scale": 0.7}
HEAD_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "logit_scale": 0.7}

OPS = {
    "rms_norm": Op("rms_norm", {"eps": 0.1}, norm_inputs, NORM),
    "layer_norm": Op("layer_norm", {"eps": 0.1}, layer_norm_inputs, NORM),
    "add_rms_norm": Op("add_rms_norm", {"eps": 0.1}, add_norm_inputs, NORM, keeps_output=True),
    "group_norm": Op("group_norm", {"num_groups": 3, "eps": 0.1}, group_norm_inputs, both("norm")),
    "modulated_rms_norm": Op("modulated_rms_norm", {"eps": 1.0}, modulated_inputs, NORM),
    "poly_norm": Op("poly_norm", {"eps": 0.1}, poly_norm_inputs, both("poly_norm")),
    "dyt": Op("dyt", {}, dyt_inputs, both("dyt")),
    "relu_squared": Op("relu_squared", {}, row_inputs, both("relu_squared")),
    "softmax": Op("softmax", {}, row_inputs, both("softmax"), keeps_output=True),
    "sparsemax": Op(
        "sparsemax", {}, row_inputs, {*both("sparsemax"), "softmax._thresholds"}, keeps_output=True
    ),
    "experts": Op("experts", {}, experts_inputs, {*RAGGED, "experts._place", "experts._activation"}),
    "experts_adapted": Op("adapted_experts", {}, adapted_experts_inputs, RAGGED, wraps="experts"),
    "hyper_connection": Op(
        "hyper_connection",
        {"layer": mirrored, "iterations": 2, "eps": 0.1, "pre_eps": 0.1, "sinkhorn_eps": 0.01},
        hyper_inputs,
        {"hyper_connection._mix", "hyper_connection._project_streams_backward"},
    ),
    "attention_residual": Op(
        "attention_residual",
        {"eps": 0.1},
        depth_inputs,
        {"attention_residual._attend_sources_backward"},
        keeps_output=True,
    ),
    "embedding": Op(
        "embedding", {"padding_idx": 1}, embedding_inputs, {"embedding._look_up", "embedding._sum_short_runs"}
    ),
    "swiglu": Op("swiglu", {}, glu_inputs, {"glu._glu"}),
    "geglu": Op("geglu", {}, glu_inputs, {"glu._glu"}),
    "geglu_exact": Op("geglu", {"approximate": "none"}, glu_inputs, {"glu._glu"}),
    "rope": Op("rope", {"unsqueeze_dim": -3}, rope_inputs, {"rope._rope"}),
    "rope_interleaved": Op("rope", {"unsqueeze_dim": -3, "interleaved": True}, rope_inputs, {"rope._rope"}),
    "norm_rope": Op("norm_rope", {"eps": 0.1}, norm_rope_inputs, {"rope._rope", "norm_rope._backward"}),
    "head": Op("linear_cross_entropy", {"skip_ignored": False}, head_inputs, {"scale._scale_rows"}),
    "head_per_token": Op("linear_cross_entropy", {"reduction": "none"}, head_inputs, {"scale._scale_rows"}),
    "head_skipping": Op("linear_cross_entropy", {"skip_ignored": True}, head_inputs, RAGGED),
    "head_smoothed": Op("linear_cross_entropy", HEAD_OPTIONS, head_inputs, ON_LOGITS),
    "head_adapted": Op(
        "adapted_cross_entropy", {}, adapted_inputs, {"scale._scale_rows"}, wraps="linear_cross_entropy"
    ),
    "token_logp": Op("token_stats", {"stats": ()}, head_inputs, {"scale._scale_rows"}),
    "token_stats": Op(
        "token_stats", {"temperature": 0.7, "softcap": 5.0}, head_inputs, {"scale._scale_rows"}
    ),
    "token_nll": Op("token_nll", {}, head_inputs, {"scale._scale_rows"}, wraps="token_stats"),
    "log_probs_at": Op("log_probs_at", {"temperature": 0.7, "skip_ignored": True}, ids_inputs, ON_LOGITS),
    "cross_entropy": Op("cross_entropy", {}, logits_inputs, ON_LOGITS),
    "cross_entropy_smoothed": Op(
        "cross_entropy", {**HEAD_OPTIONS, "reduction": "none"}, logits_inputs, ON_LOGITS
    ),
    "cross_entropy_tvd": Op("cross_entropy_tvd", {}, two_sided_inputs, {"cross_entropy_tvd._losses"}),
    "kl_div": Op("kl_div", {}, kl_inputs, DIVERGENCE),
    "kl_div_unreduced": Op("kl_div", {"reduction": "none", "log_target": True}, log_kl_inputs, DIVERGENCE),
    "tvd": Op("tvd", {}, tvd_inputs, DIVERGENCE),
    "jsd": Op("jsd", {"beta": 0.3}, jsd_inputs, DIVERGENCE),
    "linear_kl_div": Op("linear_kl_div", {}, distillation_inputs, DISTIL),
    "linear_jsd": Op("linear_jsd", {**DISTIL_OPTIONS, "reduction": "none"}, distillation_inputs, DISTIL),
    "topk_kl_div": Op("linear_topk_kl_div", {"tail": True, "softcap": 5.0}, topk_inputs, ON_LOGITS),
}

#: These are made of PyTorch's ops and of those above, so only the tests of `every_row` take them.
COMPOSED = {
    "multi_token_attention": Op(
        "multi_token_attention", {"padding": 1, "groups": 2}, scores_inputs, both("softmax")
    ),
    "neighborhood_attention": Op("neighborhood_attention", {"kernel_size": 3}, attention_inputs, set()),
}

OBJECTIVES = {
    "dpo": objective("dpo", compute_nll_loss=True),
    "orpo": objective("orpo"),
    "kto": objective("kto", use_ref_model=True),
    "grpo": objective("grpo"),
    "score_centering": objective("score_centering", correction=nn.ISCorrection(0.9, 1.1, "clamp")),
}

every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
PUBLIC = {name: op for name, op in OPS.items() if op.function in functional.__all__}
every_public_op = pytest.mark.parametrize("op", PUBLIC.values(), ids=PUBLIC)
every_op_and_objective = pytest.mark.parametrize(
    "op", [*OPS.values(), *OBJECTIVES.values()], ids=[*OPS, *OBJECTIVES]
)
every_row = pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, id=name, marks=() if op.kernels else pytest.mark.no_launch)
        for name, op in (OPS | COMPOSED | OBJECTIVES).items()
    ],
)
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
