"""A LoRA scale that changes between steps reaches a layer whose plan is already cached."""

import copy

import pytest

import liger
from support.models import assert_planned, assert_same_step, small, step, with_lora


@pytest.mark.parametrize("name", ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_new_scale_on_any_projection_applies_from_the_next_step(name, reference_device):
    """PEFT writes the scale into a dictionary of the projection, and sets no attribute."""
    stock = with_lora(small("llama"))
    liger.apply(model := copy.deepcopy(stock))
    for _ in range(2):  # the second step finds the layers unchanged
        step(model)
    for each in (stock, model):
        each.get_decoder().layers[0].get_submodule(name).set_scale("default", 3.0)
    assert_same_step(step(model), step(stock))
    assert_planned(model)
