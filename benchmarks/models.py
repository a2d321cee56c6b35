"""Forward and backward of whole models in bf16: built from their configs, SDPA, no optimizer."""

from __future__ import annotations

import contextlib
import copy
import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from .head import peer_chunk_constant
from .measure import Later, Work, elapsed, error, kernel_times, peak_bytes, require


class Case(NamedTuple):
    """A model and its batch of (sequences, length). The fields after `batch` go to transformers' config."""

    name: str
    batch: tuple[int, int]
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool


CONTENDERS = (
    "eager",
    "torch.compile",
    "liger-kernel",
    "liger-kernel tuned",
    "ours",
    "kernelize",
    "ours compiled",
)
CASES = (
    Case("Qwen3-0.6B", (8, 2048), "qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    Case("Qwen3-0.6B", (1, 1024), "qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    Case("Llama-3.2-1B", (8, 2048), "llama", 128256, 2048, 8192, 16, 32, 8, 64, True),
    Case("Llama-3-8B", (2, 2048), "llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
)


def sharing_parameters(module: Any) -> Any:
    """A deep copy that shares the parameters, so that each contender can patch its own at no memory cost."""
    return copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})


def build(case: Case, device: str = "cuda", seed: int = 0) -> Any:
    config = transformers.AutoConfig.for_model(**dict(list(case._asdict().items())[2:]))
    torch.manual_seed(seed)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )


@contextlib.contextmanager
def contender(
    name: str, case: Case, liger: Any, dynamic: bool = False, wrap: Callable[[Any], Any] = lambda model: model
) -> Iterator[Any]:
    """A new model with fixed weights, on the named contender's kernels. `wrap` may add adapters."""
    gc.collect()  # frees the previous contender's model
    model = build(case).train()
    modeling = vars(sys.modules[type(model).__module__])
    stock, wrapped = dict(modeling), wrap(model)
    if name.startswith("ours"):
        liger.apply(model, tiled_mlp=name == "ours tiled")
    elif name == "kernelize":
        liger.kernelize(model, head=True)
    if "compile" in name:
        torch.compiler.reset()
        for layer in model.model.layers:
            layer.compile(dynamic=dynamic, fullgraph=True)
        if name == "torch.compile":  # our loss is one op already
            model.loss_function = torch.compile(model.loss_function, dynamic=dynamic)
    elif name.startswith("liger-kernel"):
        import liger_kernel.transformers as peer

        getattr(peer, f"apply_liger_kernel_to_{case.model_type}")(model=model)
    try:
        yield wrapped
    finally:
        modeling.update(stock)  # liger-kernel patches the family's Python module


def floor_ms(step: Work) -> float:
    """The GPU time of a step's GEMMs and attention in milliseconds: a lower bound for any fusion."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], acc_events=True) as trace:
        step()
        torch.cuda.synchronize()
    ops = (op for op in trace.key_averages() if op.key.startswith("aten::"))
    return (
        sum(op.self_device_time_total for op in ops if op.key.endswith("mm") or "attention" in op.key) / 1e3
    )


def step_of(model: Any, ids: Tensor, **options: Any) -> list[Tensor]:
    """Forward and backward. Returns the loss and a gradient of the first layer, which passes all others."""
    loss = model(input_ids=ids, labels=ids, use_cache=False, **options).loss
    loss.backward()
    results = [loss.detach(), model.model.layers[0].self_attn.q_proj.weight.grad]
    model.zero_grad()
    return results


def held_bytes(model: Any, ids: Tensor, **options: Any) -> int:
    """The memory that is allocated at the end of forward: mostly the tensors saved for backward."""
    before = torch.cuda.memory_allocated()
    loss = model(input_ids=ids, labels=ids, use_cache=False, **options).loss
    held = torch.cuda.memory_allocated() - before
    loss.backward()
    model.zero_grad()
    return held


def captured(step: Work) -> Work:
    """`step` captured as one CUDA graph. Every replay writes its results into the same tensors."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = step()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def _measure(name: str, case: Case, liger: Any, ids: Tensor, expected: list[Tensor]) -> dict[str, Any]:
    """One contender's figures. The first contender fills `expected`, and the others must agree with it."""
    options = {}
    if name == "liger-kernel tuned":
        options["chunk_mem_const"] = peer_chunk_constant(ids.numel(), case.hidden_size, case.vocab_size)
    with contender(name, case, liger) as model:
        step = partial(step_of, model, ids, **options)
        timed = captured(step) if name == "ours captured" else step
        results = timed()
        if not expected:
            expected += results
        loss_gap, gradient_gap = map(error, results, expected)
        require(f"the loss on {name}", loss_gap, 1e-3)
        require(f"a gradient on {name}", gradient_gap, 2e-1)  # both carry every layer's bf16 rounding
        ms = elapsed({name: timed}, rounds=1, repeats=7)[name]
        return {
            "ms": ms,
            "tokens_per_s": ids.numel() / ms * 1e3,
            "peak_gib": peak_bytes(step) / 2**30,
            "held_gib": held_bytes(model, ids, **options) / 2**30,
            "gradient_gap_to_eager": gradient_gap,
        }


def _profile(title: str, case: Case, liger: Any, ids: Tensor, figures: dict[str, Any]) -> None:
    with contender("eager", case, liger) as model:
        figures["floor_ms"] = floor_ms(partial(step_of, model, ids))
        liger.apply(model)
        kernels = kernel_times(partial(step_of, model, ids), 1)
    figures["ours"].update(busy_ms=sum(kernels.values()), kernels=dict(list(kernels.items())[:24]))
    print(f"{title}: floor {figures['floor_ms']:.0f} ms, our busy time {figures['ours']['busy_ms']:.0f} ms")


def run(liger: Any, later: Later) -> dict[str, Any]:
    print("\nA step in ms (GiB above the weights: at the end of forward, and at the peak)")
    figures = {}
    for case in CASES:
        title = f"{case.name}, {case.batch[0]} x {case.batch[1]}"
        ids = torch.randint(case.vocab_size, case.batch, device="cuda")
        expected: list[Tensor] = []
        names = (*CONTENDERS, "ours captured") if case.batch[0] == 1 else CONTENDERS
        found = figures[title] = {name: _measure(name, case, liger, ids, expected) for name in names}
        cells = (
            f"{name} {f['ms']:.1f} ({f['held_gib']:.1f}, {f['peak_gib']:.1f}) " for name, f in found.items()
        )
        print(f"{title:23}", *cells, flush=True)
        later.append(partial(_profile, title, case, liger, ids, found))
    return figures


def _apply_against_kernelize(case: Case, liger: Any) -> dict[str, Any]:
    ids = torch.randint(case.vocab_size, case.batch, device="cuda")
    with contender("ours", case, liger) as applied, contender("kernelize", case, liger) as kernelized:
        models = {"ours": applied, "kernelize": kernelized}
        steps = {name: partial(step_of, model, ids) for name, model in models.items()}
        loss_gap, gradient_gap = map(error, steps["kernelize"](), steps["ours"]())
        require("the loss on kernelize", loss_gap, 1e-3)
        require("a gradient on kernelize", gradient_gap, 2e-1)
        ms = elapsed(steps, rounds=5, repeats=max(3, 16384 // ids.numel()))
        return {
            name: {
                "ms": ms[name],
                "peak_gib": peak_bytes(steps[name]) / 2**30,
                "held_gib": held_bytes(model, ids) / 2**30,
                "swapped": len(liger.report(model).swapped),
            }
            for name, model in models.items()
        }


def run_kernelize(liger: Any, later: Later) -> dict[str, Any]:
    """`kernelize(head=True)` against `apply`, interleaved, on one GPU-bound case and one CPU-bound case."""
    print("\nA step after apply, after kernelize, and their ratio")
    figures = {}
    for case in CASES[:2]:
        title = f"{case.name}, {case.batch[0]} x {case.batch[1]}"
        found = figures[title] = _apply_against_kernelize(case, liger)
        pairs = {key: (value, found["kernelize"][key]) for key, value in found["ours"].items()}
        print(
            f"{title:23}",
            *(f"{key} {a:.4g}, {b:.4g} ({b / a:.3f}) " for key, (a, b) in pairs.items()),
            flush=True,
        )
    return figures
