import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path
from types import MethodType

import pytest
import torch

import liger
from support.compare import assert_close, assert_identical
from support.models import assert_same_step, batch, count_launches, pair, small, step

NORMS_PER_LAYER = {
    "llama": 2,
    "mistral": 2,
    "qwen2": 2,
    "qwen3": 2,  # those of q and k are in the rotation
    "gemma": 2,
    "gemma2": 4,
    "gemma3_text": 4,
}
EVERYTHING = (5, 2, 2, 1)  # for a Llama of two layers


@pytest.mark.parametrize("family", NORMS_PER_LAYER)
def test_a_family_trains_as_stock_does(family, device, launches):
    stock, model = pair(family, device, **({"final_logit_softcapping": 2.0} if family == "gemma2" else {}))
    assert liger.apply(model).left == ()
    assert_same_step(step(model), step(stock))
    if launches:
        assert count_launches(model, launches) == (2 * NORMS_PER_LAYER[family] + 1, 2, 2, 1)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_in_bf16_the_error_is_no_larger_than_stocks(family, autocast, device):
    stock, model = pair(family, device, torch.float32 if autocast else torch.bfloat16)
    truth = step(copy.deepcopy(stock).double())
    liger.apply(model)

    def gradient(results):
        return torch.cat([t.flatten() for name, t in results.items() if name != "loss"])

    ours, eager = (
        step(m, call=torch.autocast(device.type, torch.bfloat16, autocast)(m)) for m in (model, stock)
    )
    assert_close("loss", ours["loss"], eager["loss"], truth["loss"], 2**-7)
    assert_close("gradients", gradient(ours), gradient(eager), gradient(truth), 2**-7)


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("rms_norm", (0, 2, 2, 1)),
        ("rope", (5, 0, 2, 1)),
        ("swiglu", (5, 2, 0, 1)),
        ("fusions", EVERYTHING),
        ("geglu", EVERYTHING),
        ("layer_norm", EVERYTHING),
        ("cross_entropy", EVERYTHING),
        ("fused_linear_cross_entropy", EVERYTHING),
    ],
)
def test_each_switch(switch, expected, triton_device, launches):
    model = small("llama", triton_device)
    liger.apply(model)
    report = liger.apply(model, **{switch: False})
    assert count_launches(model, launches) == expected
    assert all((entry.op, entry.reason) == (switch, "switched off") for entry in report.left)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_the_two_switches_of_the_loss(fused, plain, triton_device, launches):
    stock, model = pair("llama", triton_device)
    liger.apply(model, fused_linear_cross_entropy=fused, cross_entropy=plain)
    assert_same_step(step(model), step(stock))
    assert (type(model(**batch(triton_device)).logits) is torch.Tensor) != fused
    assert count_launches(model, launches)[3] == (fused or plain)
    assert count_launches(model.eval(), launches)[3] == (fused or plain)


@pytest.mark.parametrize("family", ["cohere", "phi", "stablelm", "starcoder2"])
@pytest.mark.parametrize("on", [True, False])
def test_layer_norms_are_swapped(family, on, triton_device, launches):
    stock, model = pair(family, triton_device)
    report = liger.apply(model, layer_norm=on)
    norms = sum("LayerNorm" in type(module).__name__ for module in model.modules())
    assert sum(entry.op == "layer_norm" for entry in report.swapped) == norms * on
    assert count_launches(model, launches)[0] == norms * on
    assert_same_step(step(model), step(stock))


def test_only_that_model_changes_and_revert_restores_it(triton_device, launches):
    stock, model = pair("llama", triton_device)
    attributes = [set(vars(module)) for module in model.modules()]
    random_state = torch.get_rng_state()
    liger.apply(model)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert_identical(model.state_dict(), stock.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert (
        count_launches(stock, launches) == count_launches(small("llama", triton_device), launches) == (0,) * 4
    )
    assert count_launches(model, launches) == EVERYTHING

    liger.revert(model)
    assert [
        set(vars(module)) - {"_output_capturing_hooks_installed"} for module in model.modules()
    ] == attributes
    assert count_launches(model, launches) == (0,) * 4


def test_it_holds_when_transformers_kernelizes_again(pretrained, launches):
    model = pretrained()
    assert model.use_kernels
    liger.apply(model)
    for _ in range(2):
        assert count_launches(model.train(), launches) == EVERYTHING
        assert count_launches(model.eval(), launches) == EVERYTHING
    liger.revert(model)
    assert count_launches(model.train(), launches) == (0,) * 4


def test_a_deep_copy_uses_its_own_weights(triton_device, launches):
    stock, model = pair("llama", triton_device)
    liger.apply(model)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert_same_step(step(twin), step(stock))
    assert count_launches(twin, launches) == EVERYTHING


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_without_labels_logits_are_a_tensor_and_generate_is_unchanged(dtype, device):
    stock, model = pair("qwen3", device, dtype)
    liger.apply(model)
    ids = batch(device)["input_ids"]
    assert type(model(ids).logits) is torch.Tensor
    with torch.no_grad():
        assert type(model.eval()(ids).logits) is torch.Tensor
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    assert_identical(model.generate(ids, **options), stock.eval().generate(ids, **options))


@pytest.mark.parametrize("items", [17, torch.tensor(17)], ids=["int", "tensor"])
def test_uneven_micro_batches_and_shifted_labels(items, device):
    stock, model = pair("llama", device)
    liger.apply(model, scratch_bytes=5000)
    for length in (4, 7):
        inputs = {**batch(device, length), "num_items_in_batch": items}
        if length == 7:
            inputs["shift_labels"] = inputs["labels"].flip(1)
        assert_same_step(step(model, inputs), step(stock, inputs))


def test_an_ignore_index_of_the_callers_own(reference_device):
    stock, model = pair("llama")
    liger.apply(model)
    inputs = {**batch("cpu"), "ignore_index": 0}
    inputs["labels"].clamp_(min=0)
    assert_same_step(step(model, inputs), step(stock, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    stock, model = pair("qwen3", device)
    liger.apply(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(step(model), step(stock))


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.long), "gemma2"])
def test_one_graph_under_compile(family, triton_device, launches):
    from torch._dynamo.testing import CompileCounterWithBackend

    stock, model = pair(family, triton_device, num_hidden_layers=1)
    liger.apply(model)
    counter = CompileCounterWithBackend("inductor" if family == "llama" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for items in (9, 11):
        inputs = {**batch(triton_device), "num_items_in_batch": torch.tensor(items, device=triton_device)}
        assert_same_step(step(model, inputs, compiled), step(stock, inputs))
    assert counter.frame_count == 1
    assert (launches["rope._rope"], launches["glu._glu"], launches["cross_entropy._statistics"]) == (
        4,
        4,
        2,
    )


@pytest.mark.filterwarnings("ignore:liger cannot fuse")
@pytest.mark.parametrize(
    "name", ["lm_head", "model.norm", "model.layers.0.mlp.up_proj", "model.layers.0.mlp.act_fn"]
)
def test_a_hook_is_never_bypassed(name, device):
    stock, model = pair("llama", device)
    liger.apply(model)
    for m in (stock, model):
        m.get_submodule(name).register_forward_hook(lambda module, inputs, output: output.sin())
    assert_same_step(step(model), step(stock))


def test_a_forward_of_the_users_own_is_kept_on_a_named_layer(reference_device):
    stock, model = pair("llama")
    for m in (stock, model):
        m.model.norm.forward = MethodType(lambda self, x: 2 * type(self).forward(self, x), m.model.norm)
    assert [entry.name for entry in liger.apply(model).left] == ["model.norm"]
    assert_same_step(step(model), step(stock))


def test_an_activation_exchanged_after_apply_is_used(reference_device):
    stock, model = pair("llama")
    liger.apply(model)
    for m in (stock, model):
        m.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    assert_same_step(step(model), step(stock))


def test_projections_that_answer_in_two_dtypes(reference_device):
    stock, model = pair("llama")
    liger.apply(model)
    outputs = []
    for mlp in (m.model.layers[0].mlp for m in (stock, model)):
        mlp.up_proj.register_forward_hook(lambda module, inputs, output: output.float())
        with torch.autocast("cpu", torch.bfloat16):
            outputs.append(mlp(torch.ones(2, 32)))
    torch.testing.assert_close(*outputs, rtol=2e-2, atol=2e-2)


def test_replicas_of_data_parallel_use_their_own_weights(reference_device):
    def zeroed_replica(module):
        replica = module._replicate_for_data_parallel()
        replica._modules.update({name: zeroed_replica(child) for name, child in module.named_children()})
        vars(replica).update({name: p if p is None else 0 * p for name, p in module._parameters.items()})
        return replica

    model = small("llama")
    liger.apply(model)
    with pytest.warns(UserWarning, match="nn.DataParallel gathers the logits"):
        output = zeroed_replica(model)(**batch("cpu"))
    assert_identical(output.logits, torch.zeros(2, 6, 96))


def test_a_pickled_model_is_stock_and_takes_apply_again(triton_device, launches):
    model = small("llama", triton_device)
    liger.apply(model)
    with pytest.warns(UserWarning, match="swaps are not pickled"):
        loaded = pickle.loads(pickle.dumps(model))
    assert count_launches(loaded, launches) == (0,) * 4
    assert liger.apply(loaded).left == ()
    assert count_launches(loaded, launches) == EVERYTHING


def test_the_head_stays_fused_inside_accelerates_wrapper(reference_device):
    from accelerate.utils import convert_outputs_to_fp32, extract_model_from_parallel

    def fused():
        return type(model(**batch("cpu")).logits) is not torch.Tensor

    model = small("llama")
    liger.apply(model)
    model._original_forward = model.forward  # as `Accelerator.prepare` does for mixed precision
    model.forward = MethodType(convert_outputs_to_fp32(torch.autocast("cpu")(model.forward.__func__)), model)
    assert fused()
    liger.apply(model, fused_linear_cross_entropy=False)
    assert not fused()
    assert liger.apply(model).left == ()
    assert fused()
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    assert fused()


def test_the_head_is_fused_in_eval_mode_if_gradients_are_on(reference_device):
    model = small("opt", word_embed_proj_dim=32, ffn_dim=48).eval()
    liger.apply(model)
    assert type(model(**batch("cpu")).logits) is not torch.Tensor


def test_a_model_that_computes_its_own_loss_is_reported(reference_device):
    model = small("bart", decoder_layers=1, decoder_ffn_dim=8, decoder_attention_heads=2)
    reasons = {entry.op: entry.reason for entry in liger.apply(model).left}
    assert "computes the loss itself" in reasons["fused_linear_cross_entropy"]


def test_a_resized_or_replaced_head_is_fused(triton_device, launches):
    model = small("llama", triton_device)
    liger.apply(model)
    model.resize_token_embeddings(100, mean_resizing=False)
    assert count_launches(model, launches) == EVERYTHING
    model.lm_head = torch.nn.Linear(32, 100, device=triton_device)
    assert count_launches(model, launches) == EVERYTHING


def test_a_loss_of_the_users_own_is_kept(reference_device):
    def own(logits, labels, vocab_size, **_):
        return logits.float().logsumexp(-1).mean()

    stock, model = pair("llama")
    liger.apply(model)
    stock.loss_function = model.loss_function = own
    with pytest.warns(UserWarning, match="needs the logits"):
        assert_same_step(step(model), step(stock))
    assert {entry.reason for entry in liger.apply(model).left} == {
        "its loss_function is not the stock causal one"
    }


def test_an_error_in_forward_leaves_the_head_disarmed(reference_device):
    model = small("llama")
    liger.apply(model)
    ids = batch("cpu")["input_ids"]
    with pytest.raises(IndexError):
        model(ids + 1000, labels=ids)
    assert type(model.lm_head(torch.ones(32))) is torch.Tensor


def test_the_report_says_what_was_swapped_and_why_not(reference_device):
    assert str(liger.apply(small("bitnet"), rope=False)).splitlines() == [
        "liger on plain PyTorch (cpu): 15 swapped, 4 left",
        "  swapped fused_linear_cross_entropy    1 x BitNetForCausalLM",
        "  swapped cross_entropy                 1 x BitNetForCausalLM",
        "  swapped fusions                       2 x BitNetDecoderLayer",
        "  swapped rms_norm                      9 x BitNetRMSNorm",
        "  swapped relu_squared                  2 x ReLUSquaredActivation",
        "  left    rope                          2 x BitNetAttention: switched off",
        "  left    swiglu                        2 x BitNetMLP: "
        "it holds ffn_sub_norm.weight beside its projections",
    ]


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        assert liger.apply(small("qwen3", "meta")).left == ()


def test_misuse_changes_nothing(launches):
    model = small("llama")
    with pytest.raises(TypeError, match="model is a str"):
        liger.apply("HuggingFaceTB/SmolLM2-135M")
    with pytest.raises(TypeError, match="rmsnorm"):
        liger.apply(model, rmsnorm=False)
    with pytest.raises(ValueError, match="rope is 'no'"):
        liger.apply(model, rope="no")
    assert count_launches(model, launches) == (0,) * 4


@pytest.mark.long
def test_without_the_kernels_library(built):
    """Without `kernels`, transformers gives no layer names, and the rotary function is a plain one."""
    script = """
import sys, importlib.util
sys.modules["kernels"] = None
spec = importlib.util.spec_from_file_location("liger", sys.argv[1] + "/torch-cpu/__init__.py")
liger = sys.modules["liger"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(liger)
from support.models import *
stock, model = pair("llama")
assert not hasattr(model.model.norm, "kernel_layer_name")
assert len(liger.apply(model).swapped) == 13
assert_same_step(step(model), step(stock))
"""
    subprocess.run([sys.executable, "-c", script, built], cwd=Path(__file__).parent.parent, check=True)


def test_swaps_that_a_model_around_ours_resets_are_reported(reference_device):
    stock, ours = small("llama"), small("llama")
    ours.load_state_dict(stock.state_dict())
    liger.apply(ours.model)
    ours.use_kernels = True  # as after loading
    ours.train()
    with pytest.warns(UserWarning, match="no longer runs LlamaRMSNorm.*give liger the whole model"):
        found = step(ours, inputs := batch(reference_device))
    torch.testing.assert_close(found, step(stock, inputs))
    reasons = [entry.reason for entry in liger.report(ours).left if entry.op == "rms_norm"]
    assert len(reasons) == 5
    assert all("its forward was reset" in reason for reason in reasons)
