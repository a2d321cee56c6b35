"""Under `unpad`, a layer reuses the previous layer's packed output only if nothing has written to it."""

import copy

import pytest
import torch
from transformers import LlamaModel
from transformers.modeling_outputs import BaseModelOutputWithPast

import liger
from support.models import assert_same_step, padded_batch, reason_left, small, step


class SteeredDecoder(LlamaModel):
    """Adds a vector to each layer's output, in place. It builds no mask, so pad on the right."""

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, inputs_embeds=None, **kwargs):
        hidden = self.embed_tokens(input_ids)
        angles = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles, **kwargs)
            with torch.set_grad_enabled(self.tracks_edit):
                hidden += torch.linspace(-1, 1, hidden.shape[-1])
        return BaseModelOutputWithPast(self.norm(hidden))


def steered_pair(tracks_edit):
    stock = small("llama")
    stock.model.__class__, stock.model.tracks_edit = SteeredDecoder, tracks_edit
    liger.apply(model := copy.deepcopy(stock), unpad=True)
    return stock, model


@pytest.mark.parametrize("tracks_edit", [True, False], ids=["under autograd", "under no_grad"])
def test_an_in_place_edit_of_the_hidden_states_reaches_the_gradients(tracks_edit, reference_device):
    stock, model = steered_pair(tracks_edit)
    inputs = padded_batch("cpu")
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert reason_left(model, "unpad") is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=["no_grad", "inference_mode"])
def test_an_in_place_edit_of_the_hidden_states_reaches_the_evaluation_loss(mode, reference_device):
    stock, model = (each.eval() for each in steered_pair(tracks_edit=False))
    inputs = padded_batch("cpu")
    with mode():
        torch.testing.assert_close(model(**inputs).loss, stock(**inputs).loss)
    assert reason_left(model, "unpad") is None
