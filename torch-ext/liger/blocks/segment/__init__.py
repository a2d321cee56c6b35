"""A segment runs a list of stages as one `autograd.Function`, and saves only what their backward reads.

| File | Job |
|---|---|
| `schedule.py` | the `Segment`, and the analysis of what a call saves and what it recomputes |
| `passes.py` | its forward and backward, as pure functions that `bound` or a CUDA graph can replay |
| `function.py` | the `autograd.Function` around those, with checkpointing and gradient accumulation |
"""

# ruff: noqa: F401

from .function import kept_bytes, recompute_rotation, run
from .schedule import Segment, segment_of
