"""Log-probabilities that are normalised over each token's support: the classes that a sampler could draw.

They are differences of log-probabilities over the whole vocabulary, so they follow from the head's scores.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def ids_to_score(target: Tensor, support_ids: Tensor, score_ids: Tensor | None) -> Tensor:
    """The target, the support with each class once, and `score_ids`, side by side. Padding is negative."""
    support = support_ids.sort().values
    repeated = F.pad(support[:, 1:] == support[:, :-1], (1, 0))
    rest = () if score_ids is None else (score_ids,)
    return torch.cat((target[:, None], support.masked_fill(repeated, -1), *rest), 1)


def normalized(scores: Tensor, ids: Tensor, support_size: int) -> tuple[Tensor, Tensor]:
    """The target's and the `score_ids`' log-probabilities, from the `scores` at `ids_to_score`."""
    support = slice(1, 1 + support_size)
    relative = scores - scores[:, :1]
    # The target is left out of the sum, so a confident token keeps its digits. A finite floor stands for an
    # absent class: with no other class, -inf would give a gradient of NaN.
    absent = (ids[:, support] < 0) | (ids[:, support] == ids[:, :1])
    others = relative[:, support].masked_fill(absent, -1e30).logsumexp(1)
    logp = F.logsigmoid(-others)
    return logp, (relative[:, support.stop :] + logp[:, None]).masked_fill(ids[:, support.stop :] < 0, 0)
