"""Runs a decoder's planned layers on its real tokens alone, packed into one row.

The decoder's own code still sees the padded batch, so positions, masks and hidden states are its own.
`decoder.py` decides for each call whether the padding may be dropped, and hands the layers a `Batch` as a
keyword. `layer.py` packs what a layer is given, runs the plan that `rewrite.py` has made of its own, and
unpacks the result.
"""

from .batch import KEYWORD
from .decoder import is_candidate, release_graphs, swap
from .layer import packed_call

__all__ = ["KEYWORD", "is_candidate", "packed_call", "release_graphs", "swap"]
