"""The rows (fine-tuning set-ups) and contenders of the trainer suites, and a trainer for any pair of them."""

from __future__ import annotations

import importlib
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import datasets
import huggingface_hub.constants
import torch
import transformers
from kernels import get_kernel
from peft import LoraConfig
from transformers import PrinterCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from ..adapters import LLAMA, QWEN, quantize
from ..models import Case, build
from . import data, device
from .processes import Figures, Machine

BATCH = 8  # TRL's default


class Contender(NamedTuple):
    config: dict[str, Any]  # for the trainer's config
    switches: dict[str, Any] | None = None  # for `liger.apply`; None for a peer


CONTENDERS = {
    "stock": Contender({}),
    # TRL refuses liger-kernel's fused cross entropy. Its own Triton head runs, on the tokens with a label.
    "liger-kernel": Contender({"use_liger_kernel": True}),
    "torch.compile": Contender({"torch_compile": True}),
    "ours": Contender({}, {}),
    "ours-auto": Contender({}, {"activation_bytes": "auto"}),
    "ours-smallest": Contender({}, {"activation_bytes": 0}),
    "ours-graphs": Contender({}, {"cuda_graphs": True}),
    "ours-no-graphs": Contender({}, {"cuda_graphs": False}),
    "ours-fp8": Contender({}, {"fp8": True}),
    "ours-fp8-no-copies": Contender({}, {"fp8": True, "fp8_copies": False}),
}
IN_EVERY_ROW = ("stock", "liger-kernel", "torch.compile", "ours", "ours-auto")


class Row(NamedTuple):
    """A fine-tuning set-up: one row of the results' table."""

    title: str
    case: Case
    gib: float  # an estimate of a process's GPU memory, including while it builds the model
    auto_gib: float  # the same for "ours-auto", which needs free memory of about twice its activations
    variants: tuple[str, ...] = ()  # contenders for this row, beyond `IN_EVERY_ROW`
    lora: bool = True
    nf4: bool = False
    packed: bool = False
    dpo: bool = False
    lengths: data.Lengths = data.Lengths()

    def tiny(self) -> Row:
        case = Case("tiny", (BATCH, 32), self.case.model_type, 320, 64, 128, 2, 4, 2, 16, False)
        case = case._replace(tie_word_embeddings=self.case.tie_word_embeddings)
        return self._replace(case=case, gib=2, auto_gib=2, lengths=data.Lengths(10, 32))

    def gib_of(self, contender: str) -> float:
        copies = self.gib / 2 if contender == "ours-fp8" and not self.nf4 else 0
        return self.auto_gib if contender == "ours-auto" else self.gib + copies

    def samples(self, steps: int) -> Any:
        if self.dpo:
            return data.random_pairs(self.lengths, steps * BATCH)
        return data.random_samples(self.lengths, steps * BATCH, self.case.vocab_size, self.packed)


ROWS = {
    "lora": Row("Qwen3-1.7B, LoRA", QWEN, 10, 24, ("ours-no-graphs",)),
    "8b-lora": Row("Llama-3-8B, LoRA", LLAMA, 25.5, 50, ("ours-graphs", "ours-fp8", "ours-fp8-no-copies")),
    "8b-qlora": Row("Llama-3-8B, QLoRA", LLAMA, 21, 36, ("ours-smallest", "ours-fp8"), nf4=True),
    "full": Row("Qwen3-1.7B, all weights", QWEN, 19, 32, ("ours-no-graphs",), lora=False),
    "packed": Row("Qwen3-1.7B, LoRA, packed", QWEN, 10, 32, packed=True),
    "dpo": Row("Qwen3-1.7B, LoRA, DPO", QWEN, 14, 38, dpo=True),
}


class Options(NamedTuple):
    """The command line's options for the trainer and FP8 suites."""

    machine: Machine
    rows: dict[str, tuple[str, ...]]  # each with the contenders named for it alone; empty for all rows
    contenders: tuple[str, ...]  # empty for the suite's defaults
    profiled: tuple[str, ...]
    steps: int | None
    limit: float
    tiny: bool

    def select(self, rows: dict[str, Row], usual: Callable[[Row], Sequence[str]]) -> dict[str, list[str]]:
        """The contenders of each row that is to run, in the order of `CONTENDERS`."""
        selected = {}
        for key in (key for key in self.rows or rows if key in rows):
            allowed = {*IN_EVERY_ROW, *rows[key].variants}
            names = self.rows.get(key) or (
                allowed & {*self.contenders} if self.contenders else usual(rows[key])
            )
            selected[key] = [name for name in CONTENDERS if name in names]
        return selected

    def sized(self, row: Row) -> Row:
        return row.tiny() if self.tiny else row


class Run:
    """A trainer that is ready to train, with the contender's package imported but not yet applied."""

    def __init__(
        self, row: Row, contender: str, samples: Any, dtype: torch.dtype = torch.bfloat16, **config: Any
    ) -> None:
        _keep_quiet()
        self.contender, self.liger = CONTENDERS[contender], None
        if self.contender.switches is not None:
            self.liger = get_kernel("org/liger", version=1, trust_remote_code=True)
        elif contender == "liger-kernel":
            importlib.import_module("liger_kernel.transformers.monkey_patch")

        self.model = build(row.case, device.name())
        if dtype != torch.bfloat16:
            self.model.to(dtype)
        if row.nf4:
            quantize(self.model)
        if row.packed:
            config["packing"] = True
        trainer_class, config_class = (DPOTrainer, DPOConfig) if row.dpo else (SFTTrainer, SFTConfig)
        args = config_class(
            tempfile.gettempdir(),  # nothing is written there
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=device.name() == "cpu",
            bf16=dtype == torch.bfloat16,
            max_length=row.lengths.longest,
            **self.contender.config,
            **config,
        )
        torch.manual_seed(1)  # for the adapters
        self.trainer = trainer_class(
            self.model,
            args=args,
            train_dataset=samples,
            processing_class=data.tokenizer(),
            peft_config=LoraConfig(r=16, target_modules="all-linear") if row.lora else None,
        )
        self.trainer.remove_callback(PrinterCallback)
        device.reset_peaks()  # quantising starts from a whole model in bf16

    def train(self, callback: Any) -> None:
        self.trainer.add_callback(callback)
        if self.liger is not None:
            switches = dict(self.contender.switches or {})
            if "fp8" in switches and device.name() == "cpu":
                switches["fp8"] = "force"
            self.liger.apply(self.trainer, **switches)
        self.trainer.train()

    def logged(self) -> Figures:
        logs = [log for log in self.trainer.state.log_history if "loss" in log]
        return {"losses": [log["loss"] for log in logs], "gradient_norms": [log["grad_norm"] for log in logs]}

    def what_ran(self, padded: bool = True) -> Figures:
        """Our report, and an "error" if the last step did not run the contender's kernels and features."""
        if self.contender.config.get("use_liger_kernel"):
            layer = self.model.model.layers[-1]
            rope = sys.modules[type(self.model).__module__].apply_rotary_pos_emb
            parts = {"RMSNorm": layer.input_layernorm.forward, "SwiGLU": layer.mlp.forward, "rotary": rope}
            missing = [name for name, part in parts.items() if not part.__module__.startswith("liger_kernel")]
            return {"error": f"liger-kernel did not patch {missing}"} if missing else {}
        if self.liger is None:
            return {}
        report = self.liger.report(self.trainer)
        ops = ("unpad", "cuda_graphs", "activation_bytes", "fp8", "fp8_copies")
        ran = [op for op in ops if any(entry.op == op for entry in report.swapped)]
        figures = {"report": str(report), "ran": ran}
        if padded and "unpad" not in ran:
            figures["error"] = f"unpad did not run: {[e.reason for e in report.left if e.op == 'unpad']}"
        if "fp8" in (self.contender.switches or {}) and "fp8" not in ran:
            figures["error"] = f"FP8 did not run: { {e.reason for e in report.left if e.op == 'fp8'} }"
        return figures


def _keep_quiet() -> None:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "`use_liger_kernel=True` is deprecated")
