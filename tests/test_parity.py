"""Each public name of liger-kernel is here and agrees with it, or `docs/liger-kernel.md` says why not."""

import copy
import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import liger
from support.compare import upstream_for

HOMES = {
    "liger_kernel.transformers": (liger.nn, liger),
    "liger_kernel.transformers.functional": (liger.nn.functional,),
    "liger_kernel.chunked_loss": (liger.nn,),
}
PAGE = (Path(__file__).parent.parent / "docs" / "liger-kernel.md").read_text(encoding="utf-8")
ABSENT = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|([^|]*)\|", PAGE.split("## Not here")[1], re.M))))
PUBLIC = re.compile(
    r"(Auto)?Liger\w+(?<!Function)|liger_\w+|apply_liger_\w+|is_\w+|ISCorrection|CrossEntropyOutput"
)


def originals():
    for home in HOMES:
        module = importlib.import_module(home)
        for name in sorted({*dir(module), *getattr(module, "__all__", ())}):
            if PUBLIC.fullmatch(name):
                yield home, name, getattr(module, name)


def ours(home, name):
    return next((getattr(place, name) for place in HOMES[home] if hasattr(place, name)), None)


def positional(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in found if p.kind != p.KEYWORD_ONLY]


def assert_compatible(name, mine, theirs):
    """The same arguments, in the same order and with the same defaults. Ours may have optional ones more."""
    mine, theirs = positional(mine), positional(theirs)
    assert mine[: len(theirs)] == theirs, name
    assert all(default is not inspect.Parameter.empty for _, default in mine[len(theirs) :]), name


def test_every_name_is_here_with_its_signature_or_in_the_table():
    missing = set()
    for home, name, theirs in originals():
        mine = ours(home, name)
        if mine is None:
            missing.add(name)
        elif name.startswith("apply_"):
            switches = {
                n: p.default for n, p in inspect.signature(theirs).parameters.items() if n != "kwargs"
            }
            mine(**{**switches, "model": torch.nn.Module()})
        elif not name.startswith("Auto"):
            assert_compatible(name, mine, theirs)
            if hasattr(theirs, "forward"):
                assert_compatible(name, mine.forward, theirs.forward)
    assert missing == {name for name in ABSENT if PUBLIC.fullmatch(name)}


def r(*shape, scale=1.0):
    return scale * torch.randn(shape)


def labels(count=6):
    return torch.randint(40, (count,)).index_fill(0, torch.tensor([2]), -100)


def angles(*shape):
    half = r(*shape, 8)
    return torch.cat((half, half), -1).cos(), torch.cat((half, half), -1).sin()


def turns(*shape):
    return torch.polar(torch.ones(shape), r(*shape))


CONFIG = SimpleNamespace(
    hidden_size=64, intermediate_size=128, hidden_act="silu", mlp_multipliers=(0.5, 1.5), num_experts=4
)
GELU = SimpleNamespace(hidden_size=64, intermediate_size=128, hidden_act="gelu_pytorch_tanh")


def tokens():
    return (r(2, 3, 64),)


def heads():
    return r(6, 64), r(40, 64, scale=0.1), r(6, 64), r(40, 64, scale=0.1)


def distributions(first, second):
    return first(r(6, 40), -1), second(r(6, 40), -1)


def mixing():
    return r(256, 24, scale=0.05), r(24), *(1 + r(3, scale=0.1))


#: A name -> its module's arguments, or None for a function; its inputs; how many of those take a gradient.
CALLS = {
    **dict.fromkeys(
        ("LigerRMSNorm", "LigerRMSNormForMuseGlimmer", "LigerRMSNormForMuseGlimmerTextCentered"),
        ((64,), tokens, 1),
    ),
    **dict.fromkeys(("LigerLayerNorm", "LigerDyT"), ((64,), tokens, 1)),
    **dict.fromkeys(("LigerPolyNorm", "LigerReLUSquared", "LigerSoftmax", "LigerSparsemax"), ((), tokens, 1)),
    **dict.fromkeys(
        (
            "LigerSwiGLUMLP",
            "LigerTiledSwiGLUMLP",
            "LigerQwen3MoeSwiGLUMLP",
            "LigerPhi3SwiGLUMLP",
            "LigerMLP",
            "LigerFalconH1SwiGLUMLP",
            "LigerFalconH1MLP",
            "LigerSwiGLUMLPForMuseGlimmer",
            "LigerBlockSparseTop2MLP",
        ),
        ((CONFIG,), tokens, 1),
    ),
    **dict.fromkeys(("LigerGEGLUMLP", "LigerTiledGEGLUMLP"), ((GELU,), tokens, 1)),
    **dict.fromkeys(("liger_relu_squared", "liger_softmax", "liger_sparsemax"), (None, tokens, 1)),
    "LigerMHC": ((torch.nn.Linear(64, 64),), lambda: (r(2, 3, 4, 64),), 1),
    "liger_mhc_coeffs": (None, lambda: (r(6, 4, 64), *mixing()), 6),
    "liger_mhc_forward": (None, lambda: (r(6, 4, 64), torch.tanh, *mixing()), 1),
    "liger_mhc_pre": (None, lambda: (r(6, 4, 64), r(6, 4)), 2),
    "liger_mhc_post_res": (None, lambda: (r(6, 4, 64), r(6, 64), r(6, 4), r(6, 4, 4)), 4),
    "liger_mhc_apply": (None, lambda: (r(6, 4, 64), r(6, 64), r(6, 4), r(6, 4), r(6, 4, 4)), 2),
    "liger_attn_res": (None, lambda: (r(4, 2, 3, 64), r(64, scale=0.1), r(64)), 3),
    "LigerMultiTokenAttention": ((2, 4, 3, 1, 1), lambda: (r(2, 2, 9, 9),), 1),
    "liger_multi_token_attention": (None, lambda: (r(2, 2, 9, 9), r(4, 2, 3, 3), r(4), 1, 1), 3),
    "liger_fused_neighborhood_attention": (None, lambda: (*r(3, 2, 2, 70, 32), 5, 2), 3),
    **dict.fromkeys(("liger_swiglu", "liger_geglu"), (None, lambda: (r(6, 64), r(6, 64)), 2)),
    **dict.fromkeys(
        ("liger_rope", "liger_rotary_pos_emb"),
        (None, lambda: (r(2, 4, 3, 16), r(2, 2, 3, 16), *angles(2, 3)), 2),
    ),
    "LigerExperts": ((CONFIG,), lambda: (r(6, 64), r(6, 4).topk(2).indices, r(6, 2)), 3),
    "LigerFusedAddRMSNorm": ((64,), lambda: (r(6, 64), r(6, 64)), 2),
    "LigerModulatedRMSNorm": ((64,), lambda: (r(2, 3, 64), r(2, 64), r(2, 64)), 3),
    "LigerCrossEntropyLoss": ((), lambda: (r(6, 40), labels()), 1),
    "LigerVocabParallelCrossEntropy": ((), lambda: (r(6, 1, 40), labels()[:, None]), 1),
    "LigerFusedCETVDLoss": ((), lambda: (r(6, 40), r(6, 40), labels()), 1),
    "LigerKLDIVLoss": ((), lambda: distributions(torch.log_softmax, torch.softmax), 1),
    "LigerJSD": ((), lambda: (*distributions(torch.log_softmax, torch.log_softmax), labels()), 1),
    "LigerTVDLoss": ((), lambda: (*distributions(torch.softmax, torch.softmax), labels()), 1),
    "LigerFusedLinearCrossEntropyLoss": ((), lambda: (r(40, 64, scale=0.1), r(6, 64), labels()), 2),
    "LigerFusedLinearJSD": ((), lambda: (*heads(), labels()), 2),
    "LigerFusedLinearKLDivLoss": ((), lambda: (*heads()[:2], r(6, 40).softmax(-1), labels()), 2),
    "liger_rms_norm": (None, lambda: (r(6, 64), r(64), 1e-5, 1.0, "gemma"), 2),
    "liger_fused_add_rms_norm": (None, lambda: (r(6, 64), r(6, 64), r(64), 1e-5), 3),
    "liger_modulated_rms_norm": (None, lambda: (r(6, 64), r(64), r(2, 64), r(2, 64)), 4),
    "liger_layer_norm": (None, lambda: (r(6, 64), r(64), r(64), 1e-5), 3),
    "liger_group_norm": (None, lambda: (r(2, 6, 32), r(6), r(6), 6, 3, 1e-5), 3),
    "liger_poly_norm": (None, lambda: (r(6, 64), r(3), r()), 3),
    "liger_dyt": (None, lambda: (r(6, 64), r(1), r(64), r(64)), 4),
    "liger_cross_entropy": (
        None,
        lambda: (r(6, 40), labels(), None, None, -100, None, "sum", 0.1, 0.01, 5.0),
        1,
    ),
    "liger_fused_linear_cross_entropy": (
        None,
        lambda: (*heads()[:2], labels(), r(40), None, -100, 0.01, 0.1),
        2,
    ),
    "liger_fused_linear_jsd": (None, lambda: (*heads(), labels(), 0.3, -100, 2.0), 2),
    "liger_fused_linear_kl_div": (None, lambda: (*heads()[:2], r(6, 40).softmax(-1), labels()), 2),
    "liger_fused_linear_score_centering": (
        None,
        lambda: (
            r(2, 3, 64),
            r(40, 64, scale=0.1),
            torch.randint(40, (2, 3)),
            torch.ones(2, 3),
            r(2),
            -4 + r(2, 3, scale=0.1),
            r(2, 3, 40).topk(4).indices,
            -4 + r(2, 3, 4, scale=0.1),
        ),
        2,
    ),
    "liger_kl_div": (None, lambda: distributions(torch.log_softmax, torch.softmax), 1),
    "liger_jsd": (None, lambda: (*distributions(torch.log_softmax, torch.log_softmax), labels(), 0.3), 1),
    "liger_tvd": (None, lambda: (*distributions(torch.softmax, torch.softmax), labels()), 1),
    "liger_qwen2vl_mrope": (None, lambda: (r(2, 4, 3, 16), r(2, 2, 3, 16), *angles(3, 2, 3), [3, 3, 2]), 2),
    "liger_llama4_text_rotary_pos_emb": (None, lambda: (r(2, 3, 4, 16), r(2, 3, 2, 16), turns(1, 3, 8)), 2),
    "liger_llama4_vision_rotary_pos_emb": (None, lambda: (r(2, 3, 4, 16), r(2, 3, 4, 16), turns(3, 1, 8)), 2),
    "liger_fused_linear_scaled_cross_entropy_tp": (
        None,
        lambda: (*heads()[:2], labels(), torch.distributed.group.WORLD, 0.7, -100, 1, True),
        2,
    ),
}
#: `tests/losses` and `tests/ops/test_linear_divergence.py` compare these with the originals.
ELSEWHERE = re.compile(r"LigerFusedLinear([A-Z]+O|SimPO|JSD|CosineSimilarity|ScoreCentering)Loss")


def test_every_name_that_computes_has_a_call():
    computing = {name for home, name, _ in originals() if re.match("[Ll]iger", name) and ours(home, name)}
    assert {name for name in computing if not ELSEWHERE.fullmatch(name)} == CALLS.keys()


@pytest.fixture
def group():
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def _untuned(monkeypatch):
    """Its autotuners would compile hundreds of kernels."""
    from triton.runtime import Autotuner

    monkeypatch.setattr(Autotuner, "prune_configs", lambda self, kwargs: self.configs[:1])


@pytest.mark.gpu
@pytest.mark.usefixtures("_untuned")
@pytest.mark.parametrize("name", CALLS)
def test_it_agrees_with_the_original(name, launches, request):
    if name.endswith("_tp"):
        request.getfixturevalue("group")
    home, _, theirs = next(entry for entry in originals() if entry[1] == name)
    arguments, make, tracked = CALLS[name]
    # Some of the originals take 16 bits alone, and multiply fp32 in TF32.
    dtype, limit = (
        (torch.bfloat16, 3e-2)
        if re.search("Experts|MLP|MHC|mhc|neighborhood", name)
        else (torch.float32, 2e-4)
    )
    mine, parameters = ours(home, name), [(), ()]
    if arguments is not None:
        keywords = {"hc": 4, "c": 64} if name == "LigerMHC" else {}
        mine, theirs = (
            kind(*copy.deepcopy(arguments), **keywords).to("cuda", dtype) for kind in (mine, theirs)
        )
        theirs.load_state_dict({key: p.normal_(0, 0.2) for key, p in mine.state_dict().items()})
        parameters = [[p for _, p in sorted(module.named_parameters())] for module in (mine, theirs)]
    inputs = [
        t.to("cuda", dtype if t.is_floating_point() else None) if torch.is_tensor(t) else t for t in make()
    ]

    def results(function, own):
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in inputs[:tracked]]
        # The originals write over their inputs and their incoming gradients.
        given = [t.clone() if torch.is_tensor(t) else t for t in (*leaves, *inputs[tracked:])]
        outputs = tree_leaves(function(*given))
        values, outputs = [y.detach().clone() for y in outputs], [y for y in outputs if y.requires_grad]
        torch.autograd.backward(outputs, upstream_for(outputs))
        return [*values, *(t.grad for t in (*leaves, *own) if t.requires_grad)]

    found = results(mine, parameters[0])
    assert launches or "neighborhood" in name
    for a, b in zip(found, results(theirs, parameters[1]), strict=True):
        assert a.shape == b.shape
        assert (a.float() - b).norm() <= limit * b.float().norm() + 1e-7
