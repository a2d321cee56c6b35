"""What users do with a model: passes, whose results are compared, and changes between those.

Each action takes the `Twins`. A change returns False if it does not apply to them as they are.
"""

import contextlib
import copy
import functools
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file
from torch import nn

import liger
from liger.core.accumulation import in_place as as_in_a_trainers_backward
from support import setups

HEAD, PLANS, UNPAD, GRAPHS = "fused_linear_cross_entropy", "fusions", "unpad", "cuda_graphs"
LOSS_SCALE = 64  # keeps fp16's gradients from underflow


def call(twins, model, inputs, **options):
    """The output, and what forward hooks saw at the real positions."""
    if twins.setup.padding == "packed":  # with a cache, transformers lets packed sequences see each other
        options["use_cache"] = False
    with twins.autocast(model):
        output = model(**{**inputs, **options})
    real = setups.real_positions(inputs)
    return output, {
        n: t[real] for n, t in twins.seen.items() if n.startswith("output") and t.shape[:2] == real.shape
    }


def backward(twins, loss, **options):
    """Returns what gradient hooks saw. With merged adapters nothing may be left to train."""
    if loss.requires_grad:
        (LOSS_SCALE * loss).backward(**options)
    return {name: t for name, t in twins.seen.items() if name.startswith("gradient")}


def start(model):
    model.train().zero_grad()


# Passes


def step(twins, inputs=None):
    inputs = inputs or twins.batch()

    def run(model):
        start(model)
        output, seen = call(twins, model, inputs)
        return {"loss": output.loss, **seen, **backward(twins, output.loss)}

    twins.compare(run)


def accumulate(twins):
    """Uneven micro-batches, as a trainer weights them."""
    batches = [twins.batch() for _ in range(twins.rng.choice([2, 3]))]
    count = sum((setups.next_tokens(inputs) != -100).sum() for inputs in batches)

    def run(model):
        start(model)
        losses = {}
        for i, inputs in enumerate(batches):
            loss = losses[f"loss {i}"] = call(twins, model, inputs, num_items_in_batch=count)[0].loss
            with as_in_a_trainers_backward():
                seen = backward(twins, loss)
        return {**losses, **seen}

    twins.compare(run)


def two_forwards_and_two_backwards(twins):
    batches = twins.batch(), twins.batch()

    def run(model):
        start(model)
        first, second = (call(twins, model, inputs)[0].loss for inputs in batches)
        backward(twins, first + 0.5 * second, retain_graph=True)
        return {"first loss": first, "second loss": second, **backward(twins, first)}

    twins.compare(run)


def reference_pass_before_backward(twins):
    """As in DPO, where the reference model is the same one without its adapter. Its logits are read late."""
    inputs, other = twins.batch(), twins.batch()

    def run(model):
        start(model)
        loss = call(twins, model, inputs)[0].loss
        trained = [p.requires_grad for p in model.parameters()]
        with torch.no_grad(), model.disable_adapter() if is_unmerged(model) else contextlib.nullcontext():
            reference = call(twins, model, other)[0]
        for parameter, trains in zip(model.parameters(), trained):  # PEFT has unfrozen the whole adapter
            parameter.requires_grad_(trains)
        logits = reference.logits[setups.real_positions(other)]
        return {"loss": loss, "reference loss": reference.loss, "logits": logits, **backward(twins, loss)}

    twins.compare(run)


def loss_of_ones_own(twins):
    inputs = twins.batch()
    targets, smoothing = setups.next_tokens(inputs), twins.rng.choice([0.0, 0.1])
    reduction = twins.rng.choice(["mean", "none"])
    del inputs["labels"]

    def run(model):
        start(model)
        logits = call(twins, model, inputs)[0].logits.float()
        losses = F.cross_entropy(
            logits.transpose(1, 2), targets, reduction=reduction, label_smoothing=smoothing
        )
        return {"losses": losses, **backward(twins, losses.square().mean() / 8)}

    twins.compare(run)


def step_that_reads_its_outputs(twins):
    """A penalty on a layer's hidden states, and a metric of the logits."""
    inputs = twins.batch()
    real = setups.real_positions(inputs)

    def run(model):
        start(model)
        output, _ = call(twins, model, inputs, output_hidden_states=True)
        hidden = output.hidden_states[1][real]
        seen = backward(twins, output.loss + hidden.float().square().mean())
        return {"loss": output.loss, "hidden": hidden, "logits": output.logits.detach()[real], **seen}

    twins.compare(run)


def step_from_embeddings(twins):
    """As prompt tuning does. Backward runs inside autocast, and is asked for this one gradient."""
    inputs = twins.batch()

    def run(model):
        start(model)
        embedded = model.get_input_embeddings()(inputs["input_ids"]).detach().requires_grad_()
        loss = call(twins, model, inputs, input_ids=None, inputs_embeds=embedded)[0].loss
        with twins.autocast(model):
            backward(twins, loss, inputs=None if twins.setup.checkpointing == "reentrant" else [embedded])
        return {"loss": loss, "gradient of the embeddings": embedded.grad}

    twins.compare(run)


def step_with_the_optimizer_in_backward(twins):
    """Each weight is overwritten as soon as its gradient is complete, and put back afterwards."""
    if twins.shares_weights and twins.setup.checkpointing == "reentrant":  # each layer's backward is its own
        return False
    inputs = twins.batch()

    def spoil(parameter):
        parameter.detach().fill_(float("nan"))

    def run(model):
        start(model)
        with contextlib.ExitStack() as stack:
            for parameter in (p for p in model.parameters() if p.requires_grad):
                stack.enter_context(parameter.register_post_accumulate_grad_hook(spoil))
                stack.callback(parameter.data.copy_, parameter.data.clone())
            loss = call(twins, model, inputs)[0].loss
            return {"loss": loss, **backward(twins, loss)}

    twins.compare(run)


def step_after_a_cached_prompt(twins):
    """The gradient flows through the cache. Evaluation mode keeps checkpointing from dropping that."""
    prompt, answer = setups.draw_batch(twins.rng, "none", twins.device)["input_ids"].tensor_split([4], 1)

    def run(model):
        model.eval().zero_grad()
        with twins.autocast(model):
            cache = model(input_ids=prompt, use_cache=True).past_key_values
            loss = model(input_ids=answer, labels=answer, past_key_values=cache, use_cache=True).loss
        return {"loss": loss, **backward(twins, loss)}

    twins.compare(run)


def evaluate(twins):
    """In both modes without gradients, either one first."""
    inputs, modes = twins.batch(), [torch.no_grad, torch.inference_mode]

    def run(model, mode):
        model.eval().zero_grad()
        with mode():
            output, seen = call(twins, model, inputs)
            return {"loss": output.loss, "logits": output.logits[setups.real_positions(inputs)], **seen}

    for mode in twins.rng.choice([modes, modes[::-1]]):
        print(f"    under {mode.__name__}")
        twins.compare(functools.partial(run, mode=mode))


def generate(twins):
    """The tokens are forced, so that a near tie cannot send the twins down different paths."""
    inputs = setups.draw_batch(twins.rng, "left", twins.device)
    del inputs["labels"]

    def run(model):
        model.eval().zero_grad()
        with twins.autocast(model), mock.patch.dict(vars(model.config), output_router_logits=False):
            output = model.generate(
                **inputs, max_new_tokens=3, do_sample=False, use_cache=True, output_logits=True,
                return_dict_in_generate=True, prefix_allowed_tokens_fn=lambda row, ids: [row + len(ids)],
            )  # fmt: skip
        return {"logits": torch.stack(output.logits)}

    twins.compare(run)


PASSES = [
    step,
    accumulate,
    two_forwards_and_two_backwards,
    reference_pass_before_backward,
    loss_of_ones_own,
    step_that_reads_its_outputs,
    step_from_embeddings,
    step_with_the_optimizer_in_backward,
    step_after_a_cached_prompt,
    evaluate,
    generate,
]


def optimizer_step(twins):
    """All twins take the stock gradients, and so keep equal weights."""
    gradients = {name: p.grad for name, p in twins.stock.named_parameters() if p.grad is not None}

    def update(model):
        parameters = [model.get_parameter(name) for name in gradients]
        for parameter, gradient in zip(parameters, gradients.values()):
            parameter.grad = gradient.to(parameter.dtype, copy=True)
        torch.optim.AdamW(parameters, lr=5e-3, eps=1e-3).step()

    if gradients:
        twins.change(update)


# Adapters


def inner(model):
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_unmerged(model):
    return isinstance(model, PeftModel) and not any(getattr(m, "merged", False) for m in model.modules())


def is_plain_lora(twins):
    """PEFT cannot mix the other kinds with a second adapter."""
    return is_unmerged(twins.stock) and "LoRA" in twins.setup.adapter


def add_a_first_adapter(twins):
    if isinstance(twins.stock, PeftModel):
        return False
    if twins.setup.adapter == "saved norms":
        twins.excused["saved norms"] = {PLANS, UNPAD, GRAPHS}
    twins.setup = twins.setup._replace(adapter="LoRA")
    remove_hooks(twins)
    twins.replace(lambda model: setups.with_adapter(model, "LoRA"))


def switch_adapter(twins):
    if not is_plain_lora(twins):
        return False
    if "other" not in twins.stock.peft_config:
        targets = ["k_proj", "o_proj", "qkv_proj"]
        twins.change(lambda model: model.add_adapter("other", setups.lora(target_modules=targets)))
    name = "other" if twins.stock.active_adapter == "default" else "default"
    twins.change(lambda model: model.set_adapter(name))
    twins.excused.pop("two adapters", None)


def activate_two_adapters(twins):
    if switch_adapter(twins) is False:
        return False
    twins.change(lambda model: model.base_model.set_adapter(["default", "other"]))
    twins.excused["two adapters"] = {HEAD, UNPAD, GRAPHS}


def can_merge(twins):
    """PEFT merges neither into a head that is tied, nor DoRA into 4 bits."""
    setup = twins.setup
    on_tied_head = (
        setup.adapter in ("LoRA on the head", "LoRA on the embedding")
        and twins.stock.config.tie_word_embeddings
    )
    in_4_bits = setup.quantisation and setup.adapter == "DoRA"
    return isinstance(twins.stock, PeftModel) and not on_tied_head and not in_4_bits


def merge_or_unmerge(twins):
    if not can_merge(twins):
        return False
    twins.change(lambda model: model.merge_adapter() if is_unmerged(model) else model.unmerge_adapter())


def merge_and_unload(twins):
    if not can_merge(twins) or not is_unmerged(twins.stock):
        return False
    remove_hooks(twins)
    twins.replace(lambda model: model.merge_and_unload())
    twins.change(
        lambda model: [train_if_possible(twins, model, name) for name, _ in model.named_parameters()]
    )


def train_if_possible(twins, model, name, trains=True):
    model.get_parameter(name).requires_grad_(trains and twins.stock.get_parameter(name).is_floating_point())


def freeze_some_parameters(twins):
    names = [name for name, p in twins.stock.named_parameters() if p.requires_grad]
    word = twins.rng.choice(["norm", "embed", "layers.0", "layers.2", "self_attn", "mlp", "lora_A", "lora_B"])
    frozen = [name for name in names if word in name]
    if len(frozen) in (0, len(names)):
        return False
    print(f"    those with {word}")
    twins.change(lambda model: [train_if_possible(twins, model, name, False) for name in frozen])


# Hooks and patches


def first(value):
    return value[0] if isinstance(value, tuple) else value


def bent(value):
    """Changes each token by itself."""
    y = first(value)
    y = y + 0.5 * y.tanh()
    return (y, *value[1:]) if isinstance(value, tuple) else y


def draw_module(twins):
    """The path of a module that the stock model calls. Those near the top are likelier."""
    by_depth = {}
    for path, module in inner(twins.stock).named_modules():
        is_called = type(module).forward is not nn.Module.forward and "layers.2" not in path
        if is_called and path not in ("", "model", "model.rotary_emb"):
            by_depth.setdefault(path.count("."), []).append(path)
    print(f"    {(path := twins.rng.choice(twins.rng.choice(list(by_depth.values()))))}")
    return path


def add_hook(twins, path, register, hook):
    twins.change(lambda m: twins.hooks.enter_context(register(inner(m).get_submodule(path), hook)))
    twins.excused["hooks"] = {HEAD, PLANS, UNPAD, GRAPHS}


def add_a_forward_hook(twins):
    path = draw_module(twins)

    def hook(module, args, output):
        twins.seen[f"output of {path}"] = first(output).detach().clone()
        return bent(output)

    add_hook(twins, path, nn.Module.register_forward_hook, hook)


def add_a_hook_that_works_in_place(twins):
    """As one that steers the hidden states does."""
    path = f"model.layers.{twins.rng.randrange(3)}{twins.rng.choice(['', '.self_attn', '.mlp'])}"
    if "backward hooks" in twins.excused:  # PyTorch forbids it
        return False
    if twins.setup.quantisation:  # it also forbids it for the result of bitsandbytes' CUDA product
        path = path.removesuffix(".self_attn").removesuffix(".mlp")
    print(f"    {path}")

    def hook(module, args, output):
        first(output)[..., :8] += 0.1

    add_hook(twins, path, nn.Module.register_forward_hook, hook)
    twins.excused["hooks in place"] = set()


def add_a_pre_hook(twins):
    def hook(module, args):
        return bent(args) if args and args[0].is_floating_point() else None

    add_hook(twins, draw_module(twins), nn.Module.register_forward_pre_hook, hook)


def add_a_backward_hook(twins):
    def hook(module, gradients):
        return tuple(None if g is None else 0.5 * g for g in gradients)

    if "hooks in place" in twins.excused:
        return False
    add_hook(twins, draw_module(twins), nn.Module.register_full_backward_pre_hook, hook)
    twins.excused["backward hooks"] = set()


def add_a_gradient_hook(twins):
    names = [name for name, p in twins.stock.named_parameters() if p.requires_grad and p.dim() > 1]
    if not names:
        return False
    print(f"    {(name := twins.rng.choice(names))}")

    def hook(gradient):
        twins.seen[f"gradient seen of {name}"] = gradient.clone()
        return 2 * gradient

    twins.change(lambda model: twins.hooks.enter_context(model.get_parameter(name).register_hook(hook)))


def remove_hooks(twins):
    """The switches stay excused: the first padded call afterwards only checks that the hooks are gone."""
    twins.hooks.close()


def patch(twins, owner, name):
    """A patch reaches all twins at once."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def patched(*args, **kwargs):
        return bent(stock(*args, **kwargs))

    print(f"    {owner.__name__}.{name}")
    twins.patches.enter_context(mock.patch.object(owner, name, patched))
    twins.excused["patches"] = {HEAD, PLANS, UNPAD, GRAPHS}


def patch_a_class(twins):
    path = draw_module(twins)
    owners = {type(inner(twin).get_submodule(path)) for twin in twins.models.values()}
    if len(owners) > 1 or (
        nn.Linear in owners and twins.setup.quantisation
    ):  # the wide twin has other classes
        return False
    patch(twins, *owners, "forward")


def patch_a_function(twins):
    modeling = sys.modules[type(inner(twins.stock)).__module__]
    functions = [
        *((modeling, name) for name in ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward")),
        *((F, name) for name in ("scaled_dot_product_attention", "silu", "cross_entropy")),
    ]
    patch(twins, *twins.rng.choice([function for function in functions if hasattr(*function)]))


def undo_patches(twins):
    if "patches" not in twins.excused:
        return False
    twins.patches.close()
    twins.excused["patches"] = {UNPAD, GRAPHS}


def change_settings_of_modules(twins):
    eps, scaling = twins.rng.choice([1e-2, 1e-1]), twins.rng.choice([0.2, 0.5])

    def change(model):
        layer = inner(model).model.layers[1]
        layer.self_attn.scaling = scaling
        for module in layer.modules():
            for name in {"eps", "variance_epsilon"} & vars(module).keys():
                setattr(module, name, eps)

    twins.change(change)


def exchange_two_layers(twins):
    """In place, as layer pruning and depth upscaling edit the list."""
    remove_hooks(twins)

    def reverse(model):
        layers = inner(model).model.layers
        layers[0], layers[1] = layers[1], layers[0]

    twins.change(reverse)


def replace_a_module(twins):
    """By one that `apply` has not seen."""
    name = twins.rng.choice(["mlp", "self_attn", "post_attention_layernorm"])
    if not hasattr(inner(twins.stock).model.layers[1], name):
        return False
    print(f"    {name}")
    remove_hooks(twins)
    for twin, model in twins.models.items():
        source = twins.stock if twin == "ours" else model
        module = getattr(inner(source).model.layers[1], name)
        config = {id(source.config): model.config}
        setattr(inner(model).model.layers[1], name, copy.deepcopy(module, config))
    twins.excused["a new module"] = {GRAPHS}


def share_a_module(twins):
    """Its weights then get gradients from two layers."""

    def share(model):
        layers = inner(model).model.layers
        layers[2].mlp = layers[1].mlp

    if twins.setup.family in setups.EXPERTS:
        return False
    remove_hooks(twins)
    twins.change(share)
    twins.shares_weights = True


# The model as a whole


def save_and_load(twins):
    """The files are the stock model's. Other weights are then loaded, in place or as new parameters."""
    if not twins.shares_weights and (not twins.setup.quantisation or isinstance(twins.stock, PeftModel)):
        files = []
        for name in ("ours", "stock"):
            twins.models[name].save_pretrained(folder := twins.folder / name)
            files.append({str(f.relative_to(folder)): load_file(f) for f in folder.rglob("*.safetensors")})
        assert files[0]
        torch.testing.assert_close(*files, rtol=0, atol=0)
    names = [name for name, p in twins.stock.named_parameters() if p.requires_grad]
    assign = twins.rng.random() < 0.5
    print(f"    assign={assign}")
    remove_hooks(twins)
    twins.change(
        lambda m: m.load_state_dict({n: 0.9 * m.get_parameter(n).data for n in names}, False, assign)
    )


def deep_copy(twins):
    """The original is spoiled, in case the copy still refers to it."""
    remove_hooks(twins)
    original = twins.ours
    twins.replace(copy.deepcopy)
    for parameter in original.parameters():
        parameter.data.zero_()


def move_away_and_back(twins):
    """Each weight gets new memory, as it does when the model is offloaded for a while."""

    def move(model):
        for parameter in model.parameters():
            old, parameter.data = parameter.data, parameter.data.clone()
            old.zero_()

    twins.change(move)


def revert(twins):
    if not twins.is_applied:
        return False
    liger.revert(twins.ours)
    twins.is_applied = False
    assert not liger.report(twins.ours).swapped


def apply_again(twins):
    budget, any_loss = twins.rng.choice(setups.BUDGETS), twins.rng.random() < 0.5
    twins.setup = twins.setup._replace(activation_bytes=budget, any_loss=any_loss)
    print(f"    {twins.setup.switches}")
    twins.apply()


def change_checkpointing(twins):
    print(f"    {(kind := twins.rng.choice(list(setups.CHECKPOINTING)))}")
    twins.setup = twins.setup._replace(checkpointing=kind)
    twins.change(setups.CHECKPOINTING[kind])


def change_attention(twins):
    if twins.setup.family in ("gemma2", "gpt_oss"):
        return False
    twins.setup = twins.setup._replace(attention="sdpa" if twins.setup.attention == "eager" else "eager")
    twins.change(lambda model: model.set_attn_implementation(twins.setup.attention))


def change_precision(twins):
    """Among those in 16 bits, which have the wide twin."""
    if "wide" not in twins.models or twins.setup.quantisation:
        return False
    print(f"    {(name := twins.rng.choice([name for name in setups.PRECISIONS if name != 'fp32']))}")
    twins.setup = twins.setup._replace(precision=name)
    for model in (twins.ours, twins.stock):
        for parameter in model.parameters():
            parameter.grad, parameter.data = None, parameter.data.to(setups.PRECISIONS[name].weights)
    twins.align_weights()


def grow_the_vocabulary(twins):
    if isinstance(twins.stock, PeftModel):
        return False
    twins.change(lambda model: model.resize_token_embeddings(101, mean_resizing=False))


def change_padding(twins):
    print(f"    {(padding := twins.rng.choice(setups.PADDINGS))}")
    twins.setup = twins.setup._replace(padding=padding)


def drop_a_forward(twins):
    """One whose backward never comes, as when a trainer skips a batch."""
    inputs = twins.batch()
    twins.change(lambda model: call(twins, model.train(), inputs))


CHANGES = [
    add_a_first_adapter,
    switch_adapter,
    activate_two_adapters,
    merge_or_unmerge,
    merge_and_unload,
    freeze_some_parameters,
    add_a_forward_hook,
    add_a_hook_that_works_in_place,
    add_a_pre_hook,
    add_a_backward_hook,
    add_a_gradient_hook,
    remove_hooks,
    patch_a_class,
    patch_a_function,
    undo_patches,
    change_settings_of_modules,
    exchange_two_layers,
    replace_a_module,
    share_a_module,
    save_and_load,
    deep_copy,
    move_away_and_back,
    revert,
    apply_again,
    change_checkpointing,
    change_attention,
    change_precision,
    grow_the_vocabulary,
    change_padding,
    drop_a_forward,
]
