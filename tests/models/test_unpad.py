"""`unpad`: the stock model's losses and gradients from the real tokens alone, or a report of why not."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import liger
from liger.blocks import packing
from liger.blocks import projection as projection_block
from liger.integrations.unpad import readers
from liger.ops.attention import op as attention_op
from support import families, sweep
from support.checkpoints import KINDS, gradients
from support.models import assert_same_step, padded_batch, pair, reason_left, small, step, with_lora

sides = pytest.mark.parametrize("side", ["right", "left"])


@pytest.fixture
def rows(monkeypatch):
    """The numbers of tokens that the layers' projections were run on."""
    seen, forward = set(), projection_block.forward
    monkeypatch.setattr(projection_block, "forward", lambda *a: seen.add(len(a[2])) or forward(*a))
    monkeypatch.setattr("liger.core.bound.RECORD_AT_CALL", 1 << 30)
    return seen


@pytest.fixture
def attended(monkeypatch):
    """The settings of each call of variable-length attention."""
    seen, forward = [], attention_op.forward
    monkeypatch.setattr(attention_op, "forward", lambda *a: seen.append(a[-1]) or forward(*a))
    return seen


def unpadded_pair(*args, prepare=lambda model: model, **kwargs):
    stock = prepare(small(*args, **kwargs))
    liger.apply(model := copy.deepcopy(stock), unpad=True)
    return stock, model


@sides
@pytest.mark.parametrize("prepare", [lambda model: model, with_lora], ids=["all weights", "LoRA"])
def test_only_the_real_tokens_are_computed(side, prepare, device, rows):
    stock, model = unpadded_pair("qwen3", device, prepare=prepare)
    inputs = padded_batch(device, (50, 4, 7), side)
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert reason_left(model, "unpad") is None
    assert rows == {64 if device.type == "cuda" else 61}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_under_every_kind_of_checkpointing(kind, attention, reference_device):
    stock, model = unpadded_pair("qwen3", prepare=with_lora, attn_implementation=attention)
    KINDS[kind](model)
    inputs = padded_batch("cpu")
    assert_same_step(gradients(step(model, inputs)), gradients(step(stock, inputs)))
    assert reason_left(model, "unpad") is None


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "deepseek_v3"])
def test_spare_tokens_reach_no_loss_and_no_gradient(family, reference_device, monkeypatch):
    monkeypatch.setattr("liger.integrations.unpad.batch.Packing", lambda r, d, _: packing.Packing(r, d, 16))
    model, inputs, _ = sweep.stock_run("text", family)
    assert sweep.compare_padded(liger, model, inputs) == ([], "yes")


@sides
def test_a_sliding_window(side, reference_device, attended):
    stock, model = unpadded_pair("mistral", sliding_window=3)
    inputs = padded_batch("cpu", side=side)
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert [settings.window for settings in attended] == [2, 2]


def test_packed_rows_need_no_mask(reference_device, attended):
    stock, model = unpadded_pair("llama")
    inputs = padded_batch("cpu", (9, 9))
    del inputs["attention_mask"]
    inputs["position_ids"] = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2], [0, 1, 2, 3, 4, 5, 6, 0, 1]])
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert (len(attended), reason_left(model, "unpad")) == (2, None)


@pytest.mark.parametrize(
    ("task", "family"),
    [
        ("text", "gemma2"),  # a softcap
        ("text", "gpt_oss"),  # sinks, and a router's loss
        ("text", "phi3"),
        ("text", "qwen3_next"),  # a mixer
        ("image", "qwen2_5_vl"),  # positions in three dimensions
        ("image", "qwen3_vl"),  # the decoder adds to a layer's result
        ("image", "gemma3"),  # an image's tokens see each other
    ],
)
def test_a_family(task, family, reference_device):
    model, inputs, _ = sweep.stock_run(task, family)
    assert sweep.compare_padded(liger, model, inputs) == ([], "yes")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "mistral", "phi3", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
def test_flash_attention_is_as_accurate_as_stock(family, dtype, attended):
    exact = small(family, "cuda", sliding_window=40, initializer_range=0.05)
    exact.activation_checkpointing_enable()
    stock = copy.deepcopy(exact).to(dtype)
    liger.apply(model := copy.deepcopy(stock), unpad=True)
    inputs = padded_batch("cuda", (150, 3, 77, 30), "left")
    truth = step(exact, inputs)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
        results = step(model, inputs), step(stock, inputs)
    ours, theirs = (sum((r[name] - t).norm() / t.norm() for name, t in truth.items()) for r in results)
    assert attended
    assert ours <= 1.5 * theirs


def test_hidden_states_come_back_padded_and_take_gradients(reference_device):
    inputs, found = padded_batch("cpu", side="left"), []
    for model in unpadded_pair("llama"):
        out = model(**inputs, output_hidden_states=True)
        found.append([*out.hidden_states, *torch.autograd.grad(out.loss, out.hidden_states[1:2])])
    real = inputs["attention_mask"].bool()
    for expected, ours in zip(*found):
        torch.testing.assert_close(ours[real], expected[real], rtol=1e-4, atol=1e-5)
    assert not found[1][2][~real].any()


def test_a_hook_on_a_layer_sees_and_changes_the_padded_batch(reference_device):
    stock, model = unpadded_pair("llama")
    for each in (stock, model):
        each.model.layers[0].register_forward_hook(lambda _, args, y: y * torch.arange(1, 10)[:, None])
    inputs = padded_batch("cpu")
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert reason_left(model, "unpad") is None


def test_evaluation_drops_the_padding_and_generation_keeps_it(reference_device, rows):
    stock, model = (each.eval() for each in unpadded_pair("llama"))
    inputs = padded_batch("cpu", side="left")
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).loss, stock(**inputs).loss)
    assert rows == {20}
    del inputs["labels"]
    assert torch.equal(
        *(each.generate(**inputs, max_new_tokens=3, do_sample=False) for each in (stock, model))
    )
    assert reason_left(model, "unpad") == "it fills a cache"


def test_a_probe_in_an_evaluation_does_not_hide_the_last_step(reference_device):
    _, model = unpadded_pair("mixtral")
    step(model, padded_batch("cpu"))
    before = liger.report(model)
    with torch.no_grad():
        model.eval()(**padded_batch("cpu"))
    assert liger.report(model) == before


def test_decoding_with_gradients_enabled_gets_its_cache(reference_device):
    def second_token(model):
        cache = model.eval()(torch.tensor([[5, 6, 7]])).past_key_values
        return model(torch.tensor([[9]]), cache=cache).logits

    torch.testing.assert_close(*map(second_token, unpadded_pair("llama")), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("checkpointed", [False, True], ids=["with a cache", "checkpointed"])
def test_packed_rows_when_the_config_asks_for_a_cache(checkpointed, reference_device):
    """transformers masks packed sequences from each other only if there is no KV cache."""
    stock, model = unpadded_pair("llama", use_cache=True)
    for each in (stock, model) if checkpointed else ():
        each.activation_checkpointing_enable()
    ids, positions = padded_batch("cpu", (6,))["input_ids"], torch.tensor([[0, 1, 2, 0, 1, 2]])
    losses = (each(ids, position_ids=positions, labels=ids).loss for each in (model, stock))
    torch.testing.assert_close(*losses)
    assert (reason_left(model, "unpad") is None) == checkpointed


@pytest.mark.parametrize("use_cache", [False, True], ids=["no cache", "the config's cache"])
def test_a_trainers_default_searches_the_call_stack_once(use_cache, tmp_path, monkeypatch, reference_device):
    searches, search = [], readers.why_outputs_leave_trainer
    monkeypatch.setattr(readers, "why_outputs_leave_trainer", lambda: searches.append(search()))
    model = small("llama")
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True))
    liger.apply(trainer)
    model.config.use_cache = use_cache
    model(**padded_batch("cpu")).loss.backward()
    assert reason_left(model, "unpad") is None
    assert len(searches) == 1
    liger.revert(trainer)


def test_a_pre_hooks_write_through_data_reaches_the_packed_tokens(reference_device):
    def shift(layer, args):
        args[0].data += torch.linspace(-1, 1, args[0].shape[-1])

    stock, model = unpadded_pair("llama")
    for each in (stock, model):
        each.model.layers[1].register_forward_pre_hook(shift)
    inputs = padded_batch("cpu")
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert reason_left(model, "unpad") is None


def label_after_padding(inputs):
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)


def shifted_label_on_padding(inputs):
    inputs["shift_labels"] = inputs["input_ids"] + 1


def custom_mask(inputs):
    inputs["attention_mask"] = inputs["attention_mask"].bool()[:, None, None] | torch.eye(9, dtype=torch.bool)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (label_after_padding, "a label is predicted from a padded position"),
        (shifted_label_on_padding, "a label is predicted from a padded position"),
        (custom_mask, "it was given a custom mask"),
    ],
)
def test_a_batch_that_needs_its_padding(change, reason, reference_device):
    stock, model = unpadded_pair("llama")
    change(inputs := padded_batch("cpu", side="left"))
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert reason_left(model, "unpad") == reason


def test_a_hole_in_the_mask_stays_a_hole(reference_device, attended):
    stock, model = unpadded_pair("mistral", sliding_window=3)
    inputs = padded_batch("cpu")
    inputs["attention_mask"][0, 4], inputs["labels"][0, 5] = 0, -100
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert (attended, reason_left(model, "unpad")) == ([], None)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


class Capacity(nn.Module):
    """Drops the tokens that overflow their expert."""

    def forward(self, x):
        chosen = F.one_hot(x.flatten(0, 1).argmax(-1), x.shape[-1])
        return x * ((chosen.cumsum(0) * chosen).sum(-1) <= 8).view(*x.shape[:2], 1)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(()))

    def forward(self, x):
        self.tokens.add_(x.shape[:2].numel())
        return x * 2


class AddsLoss(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, loss: x.clone())
    backward = staticmethod(lambda ctx, dx: (dx, torch.ones(())))


class Balancing(nn.Module):
    def forward(self, x):
        return AddsLoss.apply(x, x.square().mean())


@pytest.mark.parametrize(
    ("child", "reason"),
    [
        (Centring, "mixes tokens"),
        (Capacity, "mixes tokens"),
        (Counting, "keeps statistics"),
        (Balancing, "adds a loss of its own"),
    ],
)
def test_a_child_to_which_the_padding_matters(child, reason, reference_device):
    """The child is in the second layer, so it is found when the first has dropped the padding."""
    stock, model = pair("llama", attention_dropout=0.2)
    stock.model.layers[1].mlp, model.model.layers[1].mlp = child(), child()
    liger.apply(model, unpad=True)
    for _ in range(2):
        results = [torch.manual_seed(1) and step(each, padded_batch("cpu")) for each in (model, stock)]
        assert_same_step(*results)
        assert reason in reason_left(model, "unpad")


@pytest.fixture
def several_ranks(monkeypatch):
    monkeypatch.setattr("liger.integrations.unpad.decoder._ranks_run_in_step", lambda: True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rehearsal_leaves_no_trace(kind, reference_device, several_ranks):
    options = {"output_router_logits": True, "router_jitter_noise": 0.1, "num_local_experts": 4}
    stock, model = unpadded_pair("mixtral", **options)
    for each in (stock, model):
        KINDS[kind](each)
    results = [torch.manual_seed(1) and step(each, padded_batch("cpu")) for each in (model, stock)]
    assert_same_step(*map(gradients, results))
    assert "the first padded call only checks" in reason_left(model, "unpad")
    step(model, padded_batch("cpu"))
    assert reason_left(model, "unpad") is None


def test_a_rehearsal_does_not_run_a_child_that_counts(reference_device, several_ranks):
    model = small("llama")
    model.model.layers[1].mlp = Counting()
    liger.apply(model, unpad=True)
    model.model.layers[1].mlp.tokens.zero_()
    for _ in range(2):
        step(model, padded_batch("cpu"))
        assert "keeps statistics" in reason_left(model, "unpad")
    assert model.model.layers[1].mlp.tokens == 2 * 27


def test_it_resumes_when_a_hook_is_gone(reference_device):
    stock, model = unpadded_pair("llama")
    inputs, shapes = padded_batch("cpu"), []
    hook = model.model.layers[1].mlp.register_forward_hook(lambda _, args, y: shapes.append(y.shape))
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert "has a hook" in reason_left(model, "unpad")
    assert shapes == [(3, 9, 32)] * len(shapes)
    hook.remove()
    for _ in range(2):
        assert_same_step(step(model, inputs), step(stock, inputs))
    assert reason_left(model, "unpad") is None


def test_a_loss_that_reads_more_than_its_labels_is_noticed(reference_device):
    stock, model = pair("llama")
    liger.apply(model, unpad=True, fused_linear_cross_entropy=False)

    def penalised(each):
        def call(**inputs):
            out = each(**inputs)
            out.loss = out.loss + out.logits.logsumexp(-1).mean()
            return out

        return step(each, padded_batch("cpu"), call)

    penalised(model)
    with pytest.warns(UserWarning, match="keeps the padding from now on"):
        assert_same_step(penalised(model), penalised(stock))


@pytest.mark.parametrize(("pad", "reason"), [(0, None), (1, "a label is predicted from a padded position")])
def test_a_classifier_reads_the_last_token_that_is_not_its_pad_token(pad, reason, reference_device):
    stock = transformers.AutoModelForSequenceClassification.from_config(
        small("llama", pad_token_id=pad).config
    )
    liger.apply(model := copy.deepcopy(stock), unpad=True)
    inputs = {**padded_batch("cpu"), "labels": torch.tensor([0, 1, 1])}
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert reason_left(model, "unpad") == reason


def test_it_is_off_for_a_model_unless_asked_for(reference_device):
    stock, model = pair("llama")
    liger.apply(model)
    inputs = padded_batch("cpu")
    torch.testing.assert_close(model.model(**inputs)[0], stock.model(**inputs)[0], rtol=1e-4, atol=1e-4)


def test_a_copy_and_a_compiled_model_are_right(reference_device):
    stock, model = unpadded_pair("llama")
    inputs = padded_batch("cpu")
    expected = step(stock, inputs)
    step(model, inputs)
    assert_same_step(step(twin := copy.deepcopy(model), inputs), expected)
    assert reason_left(twin, "unpad") is None
    assert_same_step(step(model, inputs, torch.compile(model, backend="aot_eager")), expected)
    assert reason_left(model, "unpad") == "it runs under the compiler"


def test_a_model_without_a_plan_says_so(reference_device):
    report = liger.apply(families.tiny("text", "llama"), unpad=True, fusions=False)
    assert [e.reason for e in report.left if e.op == "unpad"] == [
        "its LlamaDecoderLayer does not run by a plan"
    ]
