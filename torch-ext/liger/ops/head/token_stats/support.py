"""Log-probabilities normalised over each token's *support*: the classes that the sampler could have drawn.

They are differences of log-probabilities over the whole vocabulary, so they follow from the scores that
`op.evaluate` returns for `ids_to_score`.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def ids_to_score(target: Tensor, support_ids: Tensor, score_ids: Tensor | None) -> Tensor:
    """Concatenates the target, the support without repeats, and `score_ids`. Padding is negative."""
    support = support_ids.sort().values
    repeated = F.pad(support[:, 1:] == support[:, :-1], (1, 0))
    rest = () if score_ids is None else (score_ids,)
    return torch.cat((target[:, None], support.masked_fill(repeated, -1), *rest), 1)


def normalized(scores: Tensor, ids: Tensor, support_size: int) -> tuple[Tensor, Tensor]:
    """The normalised log-probabilities of the target and of the `score_ids`.

    `ids` come from `ids_to_score`, and `scores` are their log-probabilities over the whole vocabulary.
    """
    support = slice(1, 1 + support_size)
    relative = scores - scores[:, :1]
    # The target is left out of the sum, so that a confident token suffers no cancellation. An absent class
    # gets a finite floor: if there were no other class, -inf would give a NaN gradient.
    absent = (ids[:, support] < 0) | (ids[:, support] == ids[:, :1])
    others = relative[:, support].masked_fill(absent, -1e30).logsumexp(1)
    logp = F.logsigmoid(-others)
    return logp, (relative[:, support.stop :] + logp[:, None]).masked_fill(ids[:, support.stop :] < 0, 0)
