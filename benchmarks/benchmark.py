"""For `kernels benchmark`: each op forward and backward in bf16, beside eager PyTorch.

A release carries this file alone, so it imports nothing from the others here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark
from torch import Tensor


class _Op:
    """A subclass defines `inputs`, `eager` and `ours`. The runner compares the first input's gradients."""

    seed = 0
    device: str
    kernel: Any
    inputs: Callable[..., list[Tensor]]
    eager: Callable[..., Any]
    ours: Callable[..., Any]

    def leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=self.device)).bfloat16().requires_grad_()

    def setup(self) -> None:
        tokens, hidden, vocabulary = (64, 256, 1024) if self.device == "cpu" else (4096, 2048, 32768)
        self.arguments = self.inputs(tokens, hidden, vocabulary)
        self.upstream = [torch.randn_like(y) for y in self._outputs(self.eager)]
        # The runner's tolerance is an absolute 0.01, which tests something only if the gradient is near 1.
        scale = 0.5 / self.verify_step().abs().max()
        self.upstream = [scale * gradient for gradient in self.upstream]

    def _outputs(self, op: Callable[..., Any]) -> tuple[Tensor, ...]:
        outputs = op(*self.arguments)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def _step(self, op: Callable[..., Any]) -> Tensor:
        leaves = [x for x in self.arguments if x.requires_grad]
        return torch.autograd.grad(self._outputs(op), leaves, self.upstream)[0]

    def benchmark_step(self) -> None:
        self.out = self._step(self.ours)

    def verify_step(self) -> Tensor:
        return self._step(self.eager)


class RMSNorm(_Op, Benchmark):
    def inputs(self, tokens: int, hidden: int, _: int) -> list[Tensor]:
        return [self.leaf(tokens, hidden), self.leaf(hidden)]

    def eager(self, x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def ours(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.kernel.functional.rms_norm(x, weight, 1e-6)


class SwiGLU(_Op, Benchmark):
    def inputs(self, tokens: int, hidden: int, _: int) -> list[Tensor]:
        return [self.leaf(tokens, 4 * hidden), self.leaf(tokens, 4 * hidden)]

    def eager(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def ours(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.kernel.functional.swiglu(gate, up)


class Rotary(_Op, Benchmark):
    def inputs(self, tokens: int, hidden: int, _: int) -> list[Tensor]:
        angles = self.leaf(1, tokens, 32).detach().repeat(1, 1, 2)
        q, k = (self.leaf(1, heads, tokens, 64) for heads in (hidden // 64, hidden // 256))
        return [q, k, angles.cos(), angles.sin()]

    def eager(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return tuple(x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin for x in (q, k))

    def ours(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return self.kernel.functional.rope(q, k, cos, sin)


class LinearCrossEntropy(_Op, Benchmark):
    def inputs(self, tokens: int, hidden: int, vocabulary: int) -> list[Tensor]:
        labels = torch.randint(vocabulary, (tokens,), device=self.device)
        return [self.leaf(tokens, hidden), self.leaf(vocabulary, hidden, scale=hidden**-0.5), labels]

    def eager(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), labels)

    def ours(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return self.kernel.functional.linear_cross_entropy(x, weight, labels)
