"""Runs every model type of the installed transformers, stock and on our ops, and writes the table.

make sweep                 # all of them, into docs/models.md
make sweep ARGS="llama"    # some, to the terminal

With a GPU it runs the Triton kernels, and otherwise the PyTorch path.
"""

import argparse
import copy
import functools
import inspect
import logging
import multiprocessing
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from support import families

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- `make sweep` writes what follows. -->\n"
TITLES = {
    "text": "Causal language models",
    "image": "Image-text-to-text models",
    "masked": "Masked language models",
    "seq2seq": "Encoder-decoders",
    "speech": "Speech-to-text models",
}
COLUMNS = {
    "Norms": ("rms_norm", "layer_norm", "group_norm"),
    "Rotary": ("rope",),
    "MLPs": ("swiglu", "geglu", "relu_squared"),
    "Experts": ("experts",),
}


class Finding(NamedTuple):
    report: object
    fused: str  # in the step that was run: "yes", "no", or the switch that it takes
    image: bool
    kernelized: bool
    mismatches: list
    planned: str  # in the step that was run
    adapted: bool  # whether it also ran with LoRA and checkpointing
    unpadded: str  # the sides on which it dropped a batch's padding


class Outcome(NamedTuple):
    """What a worker sends back for one model type."""

    message: str
    failed: bool = False
    finding: Finding | None = None  # without its report; None if there is nothing to tabulate
    row: str = ""


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**copy.deepcopy(inputs)).loss
    loss.backward()
    return {"loss": loss.detach(), **{n: p.grad for n, p in model.named_parameters() if p.grad is not None}}


def logits_of(model, inputs):
    torch.manual_seed(1)
    return model(**copy.deepcopy(inputs)).logits.detach()


def mismatches(ours, stock):
    """Each tensor within 1e-4 of its norm, above a floor for those whose true gradient is 0."""
    if ours.keys() != stock.keys():
        return sorted(ours.keys() ^ stock.keys())
    floor = 1e-6 * max(t.norm() for name, t in stock.items() if name != "loss")
    return [name for name, t in stock.items() if not (ours[name] - t).norm() <= 1e-4 * t.norm() + floor]


def stock_run(task, model_type, device="cpu"):
    model = families.tiny(task, model_type)
    inputs = {n: t.to(device) if torch.is_tensor(t) else t for n, t in families.batch_for(model).items()}
    model.to(device)
    expected = step(copy.deepcopy(model), inputs)  # a copy, because a step may move a buffer
    if not all(t.isfinite().all() for t in expected.values()):
        raise FloatingPointError("its loss or a gradient is not finite")
    return model, inputs, expected


def weights_of_experts(model):
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if hasattr(module, "has_gate") or type(module).__name__.endswith("Experts")
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3
    ]


def tuned(model):
    """With LoRA on every projection and on the experts, and with checkpointing if the type has it."""
    from peft import LoraConfig, inject_adapter_in_model

    model, head = copy.deepcopy(model), model.get_output_embeddings()
    targets = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    targets = [
        name
        for name in targets
        if head is None or model.get_submodule(name) is not model.get_output_embeddings()
    ]
    if model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable()
    torch.manual_seed(3)
    model_type, model.config.model_type = model.config.model_type, "any"  # PEFT has rules of its own for some
    stacks = weights_of_experts(model) or None
    config = LoraConfig(r=4, target_modules=targets, target_parameters=stacks, init_lora_weights=False)
    inject_adapter_in_model(config, model)
    model.config.model_type = model_type
    return model.train()


def compare_tuned(liger, model, inputs):
    """The mismatches, or None if the stock model does not train in that way. A merge by PEFT is one too."""
    try:
        model = tuned(model)
        expected = step(copy.deepcopy(model), inputs)
    except Exception:
        return None
    if not all(t.isfinite().all() for t in expected.values()) or len(expected) == 1:
        return None
    liger.apply(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrong = mismatches(step(model, inputs), expected)
    wrong += [e.reason for e in liger.report(model).left if e.op == "experts" and "PEFT" in e.reason]
    return [f"LoRA: {name}" for name in wrong]


def padded(inputs, side):
    """Three more positions in each row. The last row also loses two tokens, and with them their labels."""
    rows, result = inputs["input_ids"].shape, dict(inputs)
    for name, t in inputs.items():
        if torch.is_tensor(t) and t.shape == rows:
            fill = {"labels": -100, "input_ids": 50}.get(name, 0)
            t = t.clone()
            if name == "labels":
                t[:, :3] = -100
            if len(t) > 1 and name != "input_ids":
                t[-1, slice(-2, None) if side == "right" else slice(2)] = fill
            result[name] = torch.nn.functional.pad(t, (0, 3) if side == "right" else (3, 0), value=fill)
    return result


def compare_padded(liger, model, inputs):
    """The mismatches, and the sides on which the padding was dropped."""
    wrong, sides = [], []
    for side in ("right", "left") if "input_ids" in inputs else ():
        batch, ours = padded(inputs, side), copy.deepcopy(model)
        try:
            expected = step(copy.deepcopy(model), batch)
        except Exception:
            continue
        if all(t.isfinite().all() for t in expected.values()):
            liger.apply(ours, unpad=True)
            wrong += [f"padded on the {side}: {name}" for name in mismatches(step(ours, batch), expected)]
            sides += [side] * any(entry.op == "unpad" for entry in liger.report(ours).swapped)
            print(*(f"  {side}: {e.reason}\n" for e in liger.report(ours).left if e.op == "unpad"), end="")
    return wrong, "yes" if len(sides) == 2 else "".join(sides) or "no"


def how_planned(report):
    """ "some" if a layer ran its own code, or its plan had to call an attention module or an MLP."""
    if not any(entry.op == "fusions" for entry in report.swapped):
        return "no"
    left = [
        e
        for e in report.left
        if e.op == "fusions" and "not called" not in e.reason and "no kernel" not in e.reason
    ]
    return "some" if left else "yes"


def has_fused(report):
    return any(entry.op == "fused_linear_cross_entropy" for entry in report.swapped)


def compare(liger, model, inputs, expected):
    applied, any_loss, named = (copy.deepcopy(model) for _ in range(3))
    report = liger.apply(applied)
    liger.apply(any_loss, any_loss=True)
    wrong = [f"apply: {name}" for name in mismatches(step(applied, inputs), expected)]
    wrong += [f"any_loss: {name}" for name in mismatches(step(any_loss, inputs), expected)]
    by_default, with_switch = (has_fused(liger.report(m)) for m in (applied, any_loss))
    fused = "yes" if by_default else "`any_loss`" if with_switch else "no"
    wrong += ["any_loss: no longer fused"] * (by_default and not with_switch)
    ours, stock = ({"logits": logits_of(m, inputs)} for m in (any_loss, applied))
    wrong += [f"any_loss: {name}" for name in mismatches(ours, stock)]
    print(*(f"  {e.reason}\n" for e in liger.report(any_loss).left if e.op.startswith("fused_")), end="")

    names = {getattr(layer, "kernel_layer_name", None) for m in named.modules() for layer in _layers(m)}
    kernelized = not names.isdisjoint(liger.kernel_mapping())
    if kernelized:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            wrong += [f"kernelize: {n}" for n in mismatches(step(liger.kernelize(named), inputs), expected)]
    adapted = compare_tuned(liger, model, inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with_padding, unpadded = compare_padded(liger, model, inputs)
    wrong += [*(adapted or []), *with_padding]
    planned = how_planned(liger.report(applied))
    return Finding(
        report, fused, "pixel_values" in inputs, kernelized, wrong, planned, adapted is not None, unpadded
    )


def _layers(module):
    return (module, *getattr(module, "_kernel_funcs", {}).values())


def row(model_type, finding, task):
    swapped, left = (
        Counter(entry.op for entry in part) for part in (finding.report.swapped, finding.report.left)
    )
    cells = []
    for ops in COLUMNS.values():
        ours, others = (sum(counts[op] for op in ops) for counts in (swapped, left))
        cells.append("some" if ours and others else "yes" if ours else "no" if others else "")
    name = f"`{model_type}`" + (" (text only)" if task == "image" and not finding.image else "")
    cells = [name, finding.fused, *cells, finding.planned, finding.unpadded]
    return f"| {' | '.join([*cells, 'yes' * finding.adapted, 'yes' * finding.kernelized])} |"


def table(title, outcomes):
    findings = {name: outcome.finding for name, outcome in outcomes.items() if outcome.finding}
    skipped = [name for name in outcomes if name not in findings]
    fused, total = sum(finding.fused != "no" for finding in findings.values()), len(outcomes)
    planned = sum(finding.planned != "no" for finding in findings.values())
    adapted = sum(finding.adapted for finding in findings.values())
    unpadded = sum(finding.unpadded != "no" for finding in findings.values())
    lines = [
        f"## {title}\n",
        f"Of the {total} types in transformers {transformers.__version__}, {len(findings)} ran and matched, "
        f"{adapted} of those with LoRA and checkpointing too. "
        f"{fused} fused the head, {planned} ran planned layers, "
        f"and {unpadded} dropped their padding.\n",
        f"| Type | Fused head | {' | '.join(COLUMNS)} | Planned layers | `unpad` "
        "| Run with LoRA | `kernelize` |",
        "|---" * (len(COLUMNS) + 6) + "|",
        *(outcomes[name].row for name in findings),
        "\nNot run, because the sweep cannot make a tiny stock model of them that trains:",
        ", ".join(f"`{name}`" for name in skipped) + ".\n",
    ]
    return "\n".join(lines)


def behind_liger_kernel(liger):
    """What liger-kernel swaps and we do not. Call it last: liger-kernel changes classes."""
    from liger_kernel.transformers import monkey_patch

    models = {
        name: families.tiny(task, name)
        for task in ("text", "image")
        for name in families.TASKS[task]
        if name in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN
    }
    reports = {name: liger.apply(copy.deepcopy(model)) for name, model in models.items()}
    for name, model in models.items():
        function, report = monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN[name], reports[name]
        classes = {path: type(module).__name__ for path, module in model.named_modules()}
        function(model=model)
        ours = {entry.name for entry in report.swapped}
        missed = {
            classes.get(path, path)
            for path, module in model.named_modules()
            if ("forward" in vars(module) or type(module).__name__ != classes.get(path)) and path not in ours
        }
        if getattr(inspect.signature(function).parameters.get("rope"), "default", False):
            missed |= {entry.kind for entry in report.left if entry.op == "rope"}
        if missed:
            yield f"`{name}` ({', '.join(sorted(missed))})"


@functools.cache
def load():
    """The built package, in a process that is set up for exact and quiet comparisons."""
    import kernels
    from transformers.integrations import hub_kernels

    hub_kernels._KERNEL_MAPPING_CACHE = {}  # on a GPU, the default one downloads other people's kernels
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    return kernels.get_kernel("org/liger", version=1)


def examine(task, model_type, with_report):
    liger = load()
    try:
        stock = stock_run(task, model_type)  # on the CPU first: a bad index would break the CUDA context
        if torch.cuda.is_available():
            stock = stock_run(task, model_type, "cuda")
    except Exception as error:
        return Outcome(f"not run: {error!r:.250}")
    try:
        finding = compare(liger, *stock)
    except Exception as error:
        return Outcome(f"WRONG {error!r}", failed=True)
    message = f"WRONG {finding.mismatches[:3]}" if finding.mismatches else "matches"
    message += f"\n{finding.report}" * with_report
    return Outcome(
        message, bool(finding.mismatches), finding._replace(report=None), row(model_type, finding, task)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--tasks", nargs="+", choices=TITLES, help="all types of these alone")
    parser.add_argument("--workers", type=int, help="processes; by default one for each core")
    args = parser.parse_args()
    outcomes = {task: {} for task in args.tasks or TITLES}
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            (task, name): pool.submit(examine, task, name, bool(args.types))
            for task in outcomes
            for name in families.TASKS[task]
            if name in args.types or not args.types
        }
        for (task, name), job in jobs.items():
            outcomes[task][name] = job.result()
            print(f"{task} {name}: {job.result().message}", flush=True)
    if failures := sum(job.result().failed for job in jobs.values()):
        sys.exit(f"{failures} types differ from the stock model")
    if not args.types and not args.tasks:
        introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
        behind = ", ".join(behind_liger_kernel(load())) or "none"
        summary = f"Modules that liger-kernel swaps and we do not: {behind}.\n"
        tables = [table(TITLES[task], found) for task, found in outcomes.items()]
        PAGE.write_text("\n".join([introduction + MARK, summary, *tables]), encoding="utf-8")


if __name__ == "__main__":
    main()
