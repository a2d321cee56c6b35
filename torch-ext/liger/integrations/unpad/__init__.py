"""`unpad` and `cuda_graphs`: runs a decoder's planned layers on the real tokens only, packed into one row.

The decoder's own code still sees the padded batch, so its positions, masks and hidden states need no code for
any model family. One call goes like this:

1. `decoder.py` is the decoder's `forward`. It asks `eligibility.py` whether this call may drop its padding.
   That depends on the positions that the loss reads (`loss_positions.py`), and on who else sees the outputs
   (`readers.py`).
2. It hands the layers a `Batch` (`batch.py`) as an extra keyword argument.
3. Each layer packs its inputs, runs a packed version of its plan, and unpacks the result (`layer.py`).
   `rewrite.py` makes that version.
4. A child that the plan calls, such as a mixture of experts, is probed once to see whether the padding
   affects it (`probes.py`).

A layer or a child that turns out to need the padding is an *obstacle*. `decoder.py` explains what happens
then, and `rehearsal.py` why sharded models have to look for obstacles in another way.
"""

from .batch import KEYWORD, Batch
from .decoder import is_candidate, release_graphs, swap
from .layer import note_no_plan, packed_call

__all__ = ["KEYWORD", "Batch", "is_candidate", "note_no_plan", "packed_call", "release_graphs", "swap"]
