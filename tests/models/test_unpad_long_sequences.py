"""Under `unpad`, variable-length attention is told a maximum length that covers every sequence.

FlashAttention sizes its grid by that length, and skips the queries beyond it. The CPU path never reads it, so
without a GPU a wrong one would change no result.
"""

import copy

import pytest

import liger
from liger.ops.attention import op as attention
from support.models import assert_same_step, padded_batch, small, step


@pytest.mark.parametrize("length", [128, 129, 257])  # it is rounded up to a power of two
def test_the_maximum_length_covers_the_longest_sequence(length, reference_device, monkeypatch):
    told, forward = [], attention.forward
    monkeypatch.setattr(attention, "forward", lambda *args: told.append(args[-1].longest) or forward(*args))
    stock = small("llama", max_position_embeddings=length, num_hidden_layers=1)
    liger.apply(model := copy.deepcopy(stock), unpad=True)
    inputs = padded_batch("cpu", (5, length))
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert told
    assert all(length <= maximum < 2 * length for maximum in told)
