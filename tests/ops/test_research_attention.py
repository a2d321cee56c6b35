"""Multi-token attention and neighbourhood attention."""

from functools import partial

import pytest
import torch

from liger import functional, nn
from support import formulas
from support.compare import assert_right
from support.table import attention_inputs, scores_inputs, to

CONVOLUTIONS = [
    {"padding": 1, "sparse": True},
    {"padding": 0},
    {"padding": 3},
    {"padding": 1, "stride": 2},
    {"padding": 2, "dilation": 2},
]


@pytest.mark.parametrize("options", CONVOLUTIONS, ids=str)
def test_any_convolution(options, device):
    ours, formula = (
        partial(home.multi_token_attention, groups=2, **options) for home in (functional, formulas)
    )
    assert_right(ours, formula, to(scores_inputs((7,), 0), device, torch.float32), eps=2**-20)


@pytest.mark.parametrize("sparse", [False, True])
def test_no_query_sees_a_later_one_or_a_later_key(sparse, device):
    module = nn.LigerMultiTokenAttention(2, 3, 3, padding=1, sparse=sparse).to(device)
    scores = torch.randn(1, 2, 6, 6, device=device)
    changed = torch.where(torch.ones_like(scores).tril().bool(), scores, torch.nan)
    changed[:, :, 4:] += torch.randn(2, 6, device=device)
    torch.testing.assert_close(module(changed)[:, :, :4], module(scores)[:, :, :4])


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (1, {}),
        (64, {"scale": 0.5}),
        (131, {"dilation": 3}),
        (200, {"kernel_size": 151}),
        (9, {"kernel_size": 1}),
    ],
    ids=str,
)
def test_any_window(length, options, triton_device):
    ours, formula = (partial(home.neighborhood_attention, **options) for home in (functional, formulas))
    inputs = to(attention_inputs((3, length), 16), triton_device, torch.float32)
    if length == 1 or options.get("kernel_size") == 1:  # no score counts
        torch.testing.assert_close(ours(**inputs), inputs["value"])
    else:
        assert_right(ours, formula, inputs, eps=2**-19)


def test_the_layer_is_its_parts():
    config = nn.LigerFusedNeighborhoodAttentionConfig(hidden_size=16, num_heads=2, kernel_size=3, dropout=0.5)
    layer, x = nn.LigerFusedNeighborhoodAttentionLayer(**config.to_dict()).eval(), torch.randn(2, 9, 16)
    inner = layer.attention
    q, k, v = (
        p(layer.layer_norm(x)).view(2, 9, 2, 8).transpose(1, 2)
        for p in (inner.q_proj, inner.k_proj, inner.v_proj)
    )
    attended = formulas.neighborhood_attention(q, k, v, 3).transpose(1, 2).flatten(2)
    torch.testing.assert_close(layer(x), x + inner.out_proj(attended))
    assert not torch.equal(layer(x), layer.train()(x))
    with pytest.raises(NotImplementedError, match="mask"):
        layer(x, torch.ones(2, 9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 4}, "must be odd"),
        ({"dilation": 0}, "must be positive"),
        ({"num_heads": 3}, "divisible"),
    ],
)
def test_a_bad_window_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nn.LigerFusedNeighborhoodAttention(**{"hidden_size": 16, "num_heads": 2, **options})


def test_a_padding_by_name_is_refused():
    with pytest.raises(TypeError, match="got 'same', expected an int"):
        nn.LigerMultiTokenAttention(2, 2, 3, padding="same")
