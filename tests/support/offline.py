"""Compiles every kernel for one GPU without having it. Run as a script, outside the interpreter.

The real ops run on CPU tensors, and each launch stops after its compilation, so the kernels get
the very types, hints and launch parameters that they would get on the device.

    make build && python tests/support/offline.py build sm90 dyt

That prints each kernel's shared memory, registers and spills as JSON; sizes are in bytes. The last argument
is a row of `table.py`, or one of the `SCOPES` below.
"""

import ast
import importlib
import json
import re
import subprocess
import sys
import tempfile
import types
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

TARGETS = {
    "sm75": GPUTarget("cuda", 75, 32),
    "sm80": GPUTarget("cuda", 80, 32),
    "sm89": GPUTarget("cuda", 89, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "sm100": GPUTarget("cuda", 100, 32),
    "sm120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
WITH_FP8 = ("sm89", "sm90", "sm100", "sm120")
MEMORY_AND_MATRIX = r"cp\.async|ld\.global|mma\.|wgmma\.|tcgen05\.mma|buffer_load|global_load|v_mfma"
LABELS = torch.arange(16)


def launched_in(text):
    """The kernels that a file launches: names that start with `_`, as the first argument of a launch."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Call) and node.args:
            function, first = ast.unparse(node.func), ast.unparse(node.args[0])
            if re.search(r"launch(_cached|_tiles)?$", function) and re.fullmatch(r"_\w+|over_rows", first):
                yield first


def needs_hopper(path, text):
    """A GEMM is taken to be Hopper's unless it can also load by pointer."""
    only_by_tma = "launch_tiles(" in text and "pointer_layout(" not in text
    return only_by_tma or path.parent.name == "linear_cross_entropy" or path.name == "fused_kernel.py"


def kernels_in_source(hopper, fp8=True):
    """The names of all kernels that are launched on such a card."""
    found = set()
    for path in (Path(__file__).parents[2] / "torch-ext" / "liger").rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        if hopper or not needs_hopper(path, text):
            found.update(launched_in(text))
    return found if fp8 else found - {"_cast", "_transpose", "_balance", "_glu_to_fp8"}


def describe(kernel):
    facts = {"kernel": kernel.name, "shared": kernel.metadata.shared, "warps": kernel.metadata.num_warps}
    if " tt.dot " in kernel.asm["ttir"]:
        listing = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
        facts["instructions"] = Counter(re.findall(rf"\s((?:{MEMORY_AND_MATRIX})[\w.]*)", listing))
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
            )
        facts["registers"], facts["spilled"] = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    else:
        facts["spilled"] = 4 * int(re.search(r"\.vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[1])
    return facts


def compile_only(liger, target):
    """Turns launches into compilations, and returns the dictionary that collects them."""
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: TARGETS[target],
        )
    )
    compiled, run = {}, JITFunction.run

    def record(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    JITFunction.run = record
    liger.core.dispatch._INTERPRET = True
    launch = importlib.import_module(".core.kernels.launch", liger.__name__)
    major = int(target[2:]) // 10 if target.startswith("sm") else 0
    launch.CPU_HARDWARE = launch.Hardware(132, nvidia=major > 0, hopper=major == 9, tma=major >= 9)
    return compiled


def leaf(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def both_ways(*outputs):
    torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])


def layers_and_head(liger, dtype):
    ops, new = liger.functional, partial(leaf, dtype=dtype)
    both_ways(*ops.add_rms_norm(*new(2, 64, 4096), new(4096)))
    both_ways(ops.swiglu(new(4, 4096), new(4, 4096)))
    q, k = (new(2, 8, heads, 128).transpose(1, 2) for heads in (32, 8))
    fused, weights = liger.ops.norm_rope.op, new(2, 128).detach()
    operands = q.detach(), k.detach(), *weights, *torch.zeros(2, 1, 8, 128, dtype=dtype)
    settings = fused.Pairing(False, False), fused.NormSettings(dtype, True, 1e-6)
    fused.backward(*operands, *fused.forward(*operands, *settings), *settings, [True, True])
    both_ways(ops.linear_cross_entropy(new(16, 256), new(50257, 256), LABELS, skip_ignored=True))


def experts(liger, **options):
    index = LABELS.view(16, 1).repeat(1, 2) % 4
    weights = leaf(16, 2), leaf(4, 1536, 256), leaf(4, 256, 768)
    both_ways(liger.functional.experts(leaf(16, 256), index, *weights, **options))


def projections(liger, widths, rank=16, dropout=0.0, dtype=torch.bfloat16, autocast=None, tokens=64):
    """Forward and backward of fp32 adapters on 4-bit weights. A group of one gets a residual."""
    block = importlib.import_module(".blocks.projection", liger.__name__)
    stored, adapter = block.Quantization(64, True), block.Adapter(rank, 2.0, dropout)
    group = block.Group(
        tuple(block.Projection(256, n, dtype, False, stored, adapter) for n in widths), autocast
    )
    tensors, seed, x = [], block.new_seed("cpu"), torch.zeros(tokens, 256, dtype=dtype)
    for n in widths:
        packed, scales = (torch.zeros(n * 256 // per, dtype=torch.uint8) for per in (2, 64))
        floats = map(torch.zeros, (256, n, (), (rank, 256), (n, rank)))
        tensors += [packed, torch.zeros(16), scales, *floats]
    needs = [t.dim() == 2 for t in tensors]
    residual = x.new_zeros(tokens, *widths) if len(widths) == 1 else None
    ys, kept = block.forward(group, tensors, x, seed, len(widths), residual)
    carried = block.input_gradient(group, tensors, kept, seed, len(widths), ys, needs, True)[1]
    block.parameter_gradients(group, tensors, kept, carried, x, seed, len(widths), ys, needs)


def gemms(liger):
    """Each ragged GEMM in 16 bits: at a width that fills vectors, and at a vocabulary that does not."""
    ragged = importlib.import_module(".ops.gemm.ragged_kernel", liger.__name__)
    groups = ragged.Groups(*(torch.zeros(n, dtype=torch.int32) for n in (1, 4, 4, 4)))
    rows, weights = torch.empty(512, 1024, dtype=torch.bfloat16), torch.empty(4, 1024, 1024).bfloat16()
    ragged.multiply(rows, weights.mT, groups, rows[None])
    ragged.outer(rows, rows, groups, weights)
    ragged.multiply(rows[:, :1001], weights[:, :1001], groups, rows[None].float())
    ragged.outer(rows[:, :1001], rows, ragged.Groups(groups.used), weights[:1, :1001].float(), add=True)


def fp8(liger, new, tokens, width, gate_width, variants=True):
    """Each kernel that writes FP8, on tensors in bf16 from `new`. Returns the results."""
    ops, producers = liger.ops.fp8.op, liger.ops.fp8.producers
    x, weight, gate = new(tokens, width), new(width), new(tokens, gate_width)
    settings, narrow = producers.NormSettings(torch.bfloat16, True, 1e-6), ops.cast(x, [gate, x])
    results = [
        *producers.norm_backward(x, weight, None, x, x, settings, [True, False, False, False, True, True]),
        *producers.glu_backward(gate, gate, gate, "silu", [False, False, False, True, True]),
        ops.weight_gradient(*narrow, narrow, torch.bfloat16),
    ]
    if variants:
        results += [
            *producers.norm_forward(x, x, weight, None, settings, True),
            *producers.glu_forward(gate, gate, "silu", True),
            *producers.glu_backward(gate, gate, gate, "gelu_tanh", [True] * 5),
            *ops.transposed_stack(x, [x], ops.stack(x, [x], True)[1].amax()),
        ]
    return [t for t in results if t is not None]


def low_rank_gemms(liger):
    projections(liger, (256,))


def residual_streams(liger, dtype=torch.bfloat16, phi=torch.bfloat16, streams=4, width=4096):
    ops, logits = liger.functional, streams * (streams + 2)
    parameters = (
        leaf(streams * width, logits, dtype=phi),
        leaf(logits, dtype=torch.float32),
        leaf(3, dtype=torch.float32),
    )
    both_ways(ops.hyper_connection(leaf(64, streams, width, dtype=dtype), torch.clone, *parameters))
    both_ways(ops.attention_residual(leaf(8, 64, width, dtype=dtype), *leaf(2, width, dtype=dtype)))


def at_model_sizes(liger):
    projections(liger, (512, 128, 128), dropout=0.1, autocast=torch.bfloat16)
    projections(liger, (256,), rank=128, dropout=0.1)
    projections(liger, (256,), autocast=torch.bfloat16, tokens=128 * 132)  # on Hopper, on our GEMM
    ops = liger.functional
    layers_and_head(liger, torch.bfloat16)
    experts(liger)
    (a, b), x, weight = leaf(2, 16, 32000), leaf(16, 256), leaf(50257, 256)
    both_ways(ops.cross_entropy(a, LABELS), ops.kl_div(a, b), *ops.cross_entropy_tvd(a, b.detach(), LABELS))
    residual_streams(liger)
    both_ways(ops.sparsemax(x), ops.linear_kl_div(x, weight, x.detach(), weight.detach()))
    ops.token_stats(x.half(), weight.half(), LABELS)
    ops.token_stats(x, weight, LABELS)
    both_ways(ops.linear_cross_entropy(x, weight.detach(), LABELS, low_rank=(leaf(16, 16), leaf(50257, 16))))


def table_for(liger):
    """The rows of the fault suite, calling this build."""
    for name in [name for name in sys.modules if name.partition(".")[0] == liger.__name__]:
        sys.modules[name.replace(liger.__name__, "liger", 1)] = sys.modules[name]  # as the table imports it
    return importlib.import_module("support.table").OPS


def one_row(op):
    from support.compare import run

    run(op.ours, op.inputs("cpu", width=4096))


def rest_of_the_table(liger, launched):
    """Each row of the fault suite whose kernels have not been `launched`, so a new op needs no call here."""
    for op in table_for(liger).values():
        if not op.kernels <= launched.keys():
            one_row(op)


def every_kernel(liger):
    from support import launches

    launches.install()
    with launches.counting() as launched:
        at_model_sizes(liger)
        rest_of_the_table(liger, launched)


def variants(liger):
    """Other dtypes, widths, formulas and options."""
    for rank, dropout in ((8, 0.0), (16, 0.1), (32, 0.0), (64, 0.0), (64, 0.1)):
        projections(liger, (256,), rank, dropout)
        projections(liger, (256, 256), rank, dropout, torch.float16, torch.float16)
    projections(liger, (512, 128, 128), autocast=torch.bfloat16, tokens=128 * 132)
    ops = liger.functional
    for dtype in (torch.float16, torch.float32):
        layers_and_head(liger, dtype)
        residual_streams(liger, dtype, dtype)
    residual_streams(liger, phi=torch.float32, width=7168)
    residual_streams(liger, streams=8, width=1024)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        both_ways(ops.rms_norm(leaf(64, 4096, dtype=dtype), leaf(4096, dtype=dtype)))
        q, k = (leaf(2, 8, heads, 128, dtype=dtype).transpose(1, 2) for heads in (32, 8))
        both_ways(*ops.rope(q, k, *torch.zeros(2, 1, 8, 128, dtype=dtype)))
        x, weight = leaf(16, 256, dtype=dtype), leaf(50257, 256, dtype=dtype)
        both_ways(ops.linear_cross_entropy(x, weight, LABELS, skip_ignored=False))
        both_ways(ops.linear_cross_entropy(x, weight, LABELS, skip_ignored=True, scratch_bytes=1 << 20))
    for width in (128, 576, 8192, 65537):
        both_ways(ops.rms_norm(leaf(64, width), leaf(width), offset=1.0, casting_mode="gemma"))
    both_ways(ops.rms_norm(leaf(8, 8192, dtype=torch.float32)))
    for approximate in ("tanh", "none"):
        both_ways(ops.geglu(*leaf(4, 8192).chunk(2, -1), approximate=approximate))
    both_ways(*ops.rope(q, k, *torch.zeros(2, 1, 8, 24), interleaved=True, half_width=True))

    x, weight, bias = leaf(16, 256), leaf(50257, 256), leaf(50257)
    both_ways(ops.linear_cross_entropy(x, weight, LABELS, softcap=30.0))
    both_ways(ops.linear_cross_entropy(x, weight, LABELS, bias=bias, logit_scale=0.5, reduction="none"))
    both_ways(*ops.token_stats(x, weight, LABELS, softcap=30.0)[:4])
    both_ways(*ops.token_stats(x.half(), weight.half(), LABELS)[:4])
    both_ways(ops.token_stats(x, weight.detach(), LABELS, bias=bias, temperature=0.7).logp)
    for hidden, rank, softcap in ((2048, 16, None), (2048, 200, 30.0), (256, 1, None)):
        vocabulary = 32000 if hidden > 256 else 151936
        head = leaf(16, hidden), leaf(vocabulary, hidden).detach(), LABELS
        options = {"low_rank": (leaf(16, rank), leaf(vocabulary, rank)), "softcap": softcap}
        both_ways(ops.linear_cross_entropy(*head, **options), *ops.token_stats(*head, **options)[:4])
    ids = LABELS.view(16, 1).repeat(1, 4)
    both_ways(ops.linear_topk_kl_div(x, weight, ids, -torch.ones(16, 4), tail=True, bias=bias, softcap=30.0))
    everything = liger.nn.LigerFusedLinearCrossEntropyLoss(
        torch.ones(50257),
        label_smoothing=0.1,
        softcap=30.0,
        use_token_scaling=True,
        return_token_accuracy=True,
    )
    both_ways(everything(weight, x, LABELS, bias).loss)

    for dtype in (torch.bfloat16, torch.float32):
        for width in (1024, 4096, 65537):
            both_ways(ops.layer_norm(leaf(64, width, dtype=dtype), *leaf(2, width, dtype=dtype)))
        a, b = leaf(2, 16, 32000, dtype=dtype)
        both_ways(
            ops.cross_entropy(a, LABELS), ops.kl_div(a, b), ops.tvd(a, b, reduction="none"), ops.jsd(a, b)
        )
        x, weight = leaf(16, 64, dtype=dtype), leaf(32000, 64, dtype=dtype)
        heads = (x, weight, x.detach(), weight.detach())
        both_ways(ops.linear_kl_div(*heads), ops.linear_jsd(*heads, temperature=2.0, softcap=30.0))
    both_ways(*ops.cross_entropy_tvd(a, b.detach(), LABELS))
    both_ways(liger.nn.LigerFusedLinearCosineSimilarityLoss()(*heads, LABELS))
    both_ways(liger.nn.LigerFusedLinearKLDivLoss()(x, weight, a))

    x, vector, number = leaf(4, 16, 4096), leaf(4096), leaf(1)
    both_ways(
        ops.group_norm(leaf(8, 32, 512), 8, leaf(32), leaf(32)), ops.group_norm(x, 2, leaf(16), leaf(16))
    )
    for side in (55, 64):
        both_ways(ops.group_norm(leaf(2, 16, side, side), 2, leaf(16), leaf(16)))
    both_ways(ops.modulated_rms_norm(x, vector, *leaf(2, 4, 1, 4096)), ops.poly_norm(x, leaf(3), number))
    both_ways(ops.dyt(x, number, vector, vector), ops.relu_squared(x), ops.softmax(x), ops.sparsemax(x))
    experts(liger, up_bias=leaf(4, 1536), down_bias=leaf(4, 256), layout="interleaved", limit=7.0)


def train_at_new_lengths(liger, compiled):
    """Returns how many kernels the later lengths have added to those of the first few."""
    from support.models import small, step

    model = small("qwen3", dtype=torch.bfloat16, num_hidden_layers=1, hidden_size=64, head_dim=32)
    liger.apply(model)
    for length in (512, 333, 40, None, 1000, 777, 17, 256):
        if length is None:
            before = len(compiled)
        else:
            ids = torch.ones((2, length), dtype=torch.long)
            step(model, {"input_ids": ids, "labels": ids})
    return len(compiled) - before


#: What the command line can compile besides a row of the table. Add a kernel here while it is not yet an op.
SCOPES = {"each kernel": every_kernel, "variants": every_kernel, "gemms": gemms, "low rank": low_rank_gemms}

if __name__ == "__main__":
    import kernels

    sys.path.insert(0, str(Path(__file__).parents[1]))
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    build, card, scope = sys.argv[1:]
    package = kernels.get_local_kernel(Path(build))
    kernels_compiled = compile_only(package, card)
    if scope == "lengths":
        print(train_at_new_lengths(package, kernels_compiled))
    else:
        if scope in SCOPES:
            SCOPES[scope](package)
        elif scope in (rows := table_for(package)):
            one_row(rows[scope])
        else:
            sys.exit(f"{scope!r} is neither a row of tests/support/table.py nor one of {list(SCOPES)}")
        if scope == "variants":
            variants(package)
        if card in WITH_FP8 and scope in ("each kernel", "variants"):
            blank = partial(torch.zeros, dtype=torch.bfloat16)
            fp8(package, lambda *shape: blank(shape), 16, 256, 14336, scope == "variants")
        print(json.dumps([describe(kernel) for kernel in kernels_compiled.values()]))
