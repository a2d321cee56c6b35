"""Functions that put a tensor's values into the non-contiguous or unaligned layouts that models produce."""

import torch


def transposed(t):
    return t.mT.contiguous().mT if t.dim() > 1 else t


def leading_swapped(t):
    return t.transpose(-2, -3).contiguous().transpose(-2, -3) if t.dim() > 2 else t


def sliced(t):
    return torch.cat((t, t[:, :1]), 1)[:, :-1] if t.dim() > 1 else t


def packed(t):
    return torch.cat((t, t, t), -1).chunk(3, -1)[1] if t.dim() else t


def padded(t, gap):
    """With `gap` NaNs after each row, which spoil whatever reads them."""
    if not t.dim() or not t.is_floating_point():
        return t
    return torch.nn.functional.pad(t, (0, gap), value=torch.nan)[..., :-gap]


def offset(t):
    return torch.cat((t.new_zeros(1), t.flatten()))[1:].view(t.shape)


def every_other(t):
    return torch.stack((t, t), -1)[..., 0]


def lazily_negated(t):
    """The same values, stored with the other sign, as in `z.conj().imag`."""
    return torch._neg_view(-t) if t.is_floating_point() else t


def expanded_rows(t):
    return t[:1].expand(t.shape) if t.dim() else t


def expanded_scalar(t):
    return t.flatten()[0].expand(t.shape)


FORMS = [transposed, leading_swapped, sliced, packed, offset, every_other, lazily_negated, expanded_rows]
