"""Each op as its users write it in eager PyTorch. Run in float64, these are the tests' ground truth."""

import collections
import math

import torch
import torch.nn.functional as F

TokenStats = collections.namedtuple("TokenStats", "logp lse entropy mean_logit is_top1")


def up(x):
    return x if x.dtype == torch.float64 else x.float()


def rms_norm(x, weight=None, eps=1e-6, *, offset=0.0, casting_mode="llama"):
    h = x if casting_mode == "none" else up(x)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)
    if weight is None:
        return h.to(x.dtype)
    if casting_mode == "gemma":
        return (h * (offset + up(weight))).to(x.dtype)
    return (offset + weight) * h.to(x.dtype)


def add_rms_norm(x, residual, *args, **options):
    summed = x + residual
    return rms_norm(summed, *args, **options), summed


def norm_rope(
    q, k, fixed_cos, fixed_sin, q_weight, k_weight, *, interleaved=False, half_width=False, **options
):
    q, k = rms_norm(q, q_weight, **options), rms_norm(k, k_weight, **options)
    return rope(q, k, fixed_cos, fixed_sin, unsqueeze_dim=-3, interleaved=interleaved, half_width=half_width)


def swiglu(gate, up):
    return F.silu(gate) * up


def geglu(gate, up, *, approximate="tanh"):
    return F.gelu(gate, approximate=approximate) * up


def rope(q, k, cos, sin, *, unsqueeze_dim=1, interleaved=False, half_width=False):
    if half_width:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat((t, t), -1) for t in (cos, sin))
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    width = cos.shape[-1]
    index = torch.arange(width, device=q.device)
    partner = index ^ 1 if interleaved else (index + width // 2) % width
    sign = torch.where(partner > index, -1, 1)

    def rotate(x):
        return torch.cat((x[..., :width] * cos + x[..., partner] * sign * sin, x[..., width:]), -1)

    return rotate(q), rotate(k)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def finished(logits, logit_scale=1.0, softcap=None):
    z = logits * logit_scale
    return up(z if softcap is None else softcap * torch.tanh(z / softcap))


def linear(x, weight, bias=None, low_rank=None):
    y = F.linear(x, weight, bias)
    return y if low_rank is None else y + F.linear(*low_rank)


def logits_of(x, weight, bias=None, logit_scale=1.0, softcap=None, low_rank=None):
    return finished(linear(x, weight, bias, low_rank), logit_scale, softcap)


def cross_entropy(
    logits, target, *, class_weight=None, token_weight=None, ignore_index=-100, reduction="mean",
    label_smoothing=0.0, z_loss=0.0, logit_scale=1.0, softcap=None,
):  # fmt: skip
    z = finished(logits, logit_scale, softcap).reshape(-1, logits.shape[-1])
    labels = target.to(z.device).long().reshape(-1)
    counted = labels != ignore_index
    classes = None if class_weight is None else class_weight.to(z.dtype)
    losses = F.cross_entropy(
        z, labels, classes, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    squares = z_loss * z.logsumexp(-1).square() * counted
    if reduction == "mean":
        losses = losses / (counted.sum() if classes is None else classes[labels[counted]].sum())
        squares = squares / counted.sum()
    losses = (losses + squares).reshape(target.shape)
    if token_weight is not None:
        losses = losses * token_weight
    return losses if reduction == "none" else losses.sum()


def linear_cross_entropy(
    x, weight, target, *, bias=None, low_rank=None, scratch_bytes=None, accum_dtype=None, skip_ignored=None,
    **options,
):  # fmt: skip
    return cross_entropy(linear(x, weight, bias, low_rank), target, **options)


def adapted_cross_entropy(low_x, low_weight, **options):
    return linear_cross_entropy(**options, low_rank=(low_x, low_weight))


def kl_div(input, target, *, reduction="batchmean", log_target=False):
    losses = F.kl_div(up(input), up(target), reduction="none", log_target=log_target)
    divisor = {"batchmean": len(input), "mean": input.numel()}.get(reduction, 1)
    return losses if reduction == "none" else (losses / divisor).sum()


def over_tokens(losses, labels, ignore_index, reduction):
    counted = losses.new_ones(losses.shape[:-1]) if labels is None else labels != ignore_index
    losses = losses * counted[..., None]
    divisor = {"batchmean": counted.sum(), "mean": counted.sum() * losses.shape[-1]}.get(reduction, 1)
    return losses if reduction == "none" else (losses / divisor).sum()


def tvd(p, q, *, labels=None, ignore_index=-100, reduction="batchmean"):
    return over_tokens((up(p) - up(q)).abs() / 2, labels, ignore_index, reduction)


def jsd(log_student, log_teacher, *, labels=None, ignore_index=-100, beta=0.5, reduction="batchmean"):
    s, t = up(log_student), up(log_teacher)
    if beta in (0, 1):
        losses = t.exp() * (t - s) if beta == 0 else s.exp() * (s - t)
    else:
        m = torch.logaddexp(t + math.log(beta), s + math.log(1 - beta))
        losses = beta * t.exp() * (t - m) + (1 - beta) * s.exp() * (s - m)
    return over_tokens(losses, labels, ignore_index, reduction)


def linear_jsd(
    x, weight, teacher_x, teacher_weight, *, temperature=1.0, bias=None, logit_scale=1.0, softcap=None,
    teacher_bias=None, teacher_logit_scale=1.0, teacher_softcap=None, scratch_bytes=None, accum_dtype=None,
    skip_ignored=None, **options,
):  # fmt: skip
    student = logits_of(x, weight, bias, logit_scale, softcap)
    teacher = logits_of(teacher_x, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap)
    loss = jsd(*((z / temperature).log_softmax(-1) for z in (student, teacher)), **options)
    return loss.sum(-1) if loss.dim() else loss


def linear_kl_div(*args, reverse=False, **options):
    return linear_jsd(*args, beta=int(reverse), **options)


def token_stats(
    x, weight, target, *, stats=TokenStats._fields, bias=None, temperature=1.0, logit_scale=1.0, softcap=None,
    ignore_index=-100, scratch_bytes=None, skip_ignored=None, low_rank=None,
):  # fmt: skip
    z = logits_of(x, weight, bias, logit_scale, softcap, low_rank) / temperature
    target = target.to(z.device).long()
    counted, logp = target != ignore_index, z.log_softmax(-1)
    found = {
        "logp": logp.gather(-1, (target * counted)[..., None])[..., 0],
        "lse": z.logsumexp(-1),
        "entropy": -(logp.exp() * logp.clamp(min=-1e4)).sum(-1),
        "mean_logit": z.mean(-1),
        "is_top1": z.argmax(-1) == target,
    }
    return TokenStats(
        *(t.masked_fill(~counted, 0) if n in ("logp", *stats) else None for n, t in found.items())
    )


def adapted_token_stats(low_x, low_weight, **options):
    return token_stats(**options, low_rank=(low_x, low_weight))


def token_nll(x, weight, target, bias=None, scratch_bytes=None):
    return -token_stats(x, weight, target, bias=bias).logp.sum()


def log_probs_at(
    x, weight, ids, *, bias=None, low_rank=None, temperature=1.0, logit_scale=1.0, softcap=None,
    ignore_index=-100, scratch_bytes=None, skip_ignored=None,
):  # fmt: skip
    logp = (logits_of(x, weight, bias, logit_scale, softcap, low_rank) / temperature).log_softmax(-1)
    padding = ids.to(x.device) == ignore_index
    return logp.gather(-1, ids.to(x.device).long().masked_fill(padding, 0)).masked_fill(padding, 0)


def linear_topk_kl_div(
    x, weight, ids, teacher_logp, *, labels=None, renormalize=False, tail=False, reduction="batchmean",
    bias=None, low_rank=None, temperature=1.0, logit_scale=1.0, softcap=None, ignore_index=-100,
    scratch_bytes=None, skip_ignored=None,
):  # fmt: skip
    logq = (logits_of(x, weight, bias, logit_scale, softcap, low_rank) / temperature).log_softmax(-1)
    k, given = ids.shape[-1], ids != ignore_index
    counted = given.any(-1) if labels is None else given.any(-1) & (labels != ignore_index)
    if renormalize or tail:
        given = given & ~(ids[..., None] == ids[..., None, :]).tril(-1).any(-1)
    ids = ids.long().masked_fill(~given, 0)
    s, t = (side.masked_fill(~given, -1e30) for side in (logq.gather(-1, ids), up(teacher_logp)))
    if renormalize:
        s, t = s.log_softmax(-1), t.log_softmax(-1)
    losses = (t.exp() * (t - s)).sum(-1)
    if tail:
        listed = torch.zeros_like(logq).scatter_add(-1, ids, given.to(logq.dtype)) > 0
        mass = (1 - t.exp().sum(-1)).clamp(min=0) * ~listed.all(-1)
        losses = losses + mass.xlogy(mass) - mass * logq.masked_fill(listed, -1e30).logsumexp(-1)
    losses = losses * counted
    divisor = {"batchmean": counted.sum(), "mean": counted.sum() * k}.get(reduction, 1)
    return losses if reduction == "none" else (losses / divisor).sum()


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    if x.shape[1] * x.shape[2:].numel() <= num_groups:  # PyTorch refuses a lone value in a group
        return (0 * x + 0 * weight.view(-1, *[1] * (x.dim() - 2)) + bias.view(-1, *[1] * (x.dim() - 2))).to(
            x.dtype
        )
    if weight is None and bias is not None:  # PyTorch's CUDA backward fails on a bias alone
        weight = torch.ones_like(bias)
    return F.group_norm(x, num_groups, weight, bias, eps)


def modulated_rms_norm(x, weight, scale, shift=None, **options):
    y = rms_norm(x, weight, **options) * (1 + scale)
    return y if shift is None else y + shift


def poly_norm(x, weight, bias=None, eps=1e-6):
    y = sum(w * rms_norm(up(x) ** power, eps=eps) for power, w in zip((3, 2, 1), weight))
    return (y if bias is None else y + bias).to(x.dtype)


def dyt(x, alpha, weight, bias=None):
    y = weight * torch.tanh(alpha * x)
    return y if bias is None else y + bias


def relu_squared(x):
    return x.relu() * x.relu()


def softmax(x, dim=-1):
    return x.softmax(dim)


def sparsemax(x, dim=-1):
    """Algorithm 1 of Martins and Astudillo, 2016."""
    z = up(x).movedim(dim, -1)
    ordered, ranks = z.sort(descending=True).values, torch.arange(1, z.shape[-1] + 1, device=x.device)
    size = (1 + ranks * ordered > ordered.cumsum(-1)).sum(-1, keepdim=True).clamp(min=1)
    tau = (ordered.cumsum(-1).gather(-1, size - 1) - 1) / size
    return (z - tau).relu().movedim(-1, dim).to(x.dtype)


def cross_entropy_tvd(logits, teacher_logits, target, *, ignore_index=-100):
    distance = (up(logits).softmax(-1) - up(teacher_logits).softmax(-1)).abs().sum(-1) / 2
    losses = cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")
    return losses, distance * (target != ignore_index)


ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu_squared": relu_squared,
}


def experts(
    x, index, weights, up_weight, down_weight, *, up_bias=None, down_bias=None, activation="silu",
    layout="halves", limit=None, alpha=1.0, lift=0.0,
):  # fmt: skip
    """Runs every expert on every token, and weights the results by the routing."""
    act, total = ACTIVATIONS[activation], 0
    for e in range(len(up_weight)):
        h = F.linear(x, up_weight[e], None if up_bias is None else up_bias[e])
        if layout == "ungated":
            h = act(h)
        else:
            gate, other = (h[..., ::2], h[..., 1::2]) if layout == "interleaved" else h.chunk(2, -1)
            if limit is not None:
                gate, other = gate.clamp(max=limit), other.clamp(-limit, limit)
            h = act(alpha * gate) / alpha * (other + lift)
        y = F.linear(h, down_weight[e], None if down_bias is None else down_bias[e])
        total = total + up(y * (weights * (index == e)).sum(-1, keepdim=True))
    return total.to(x.dtype)


def adapted_experts(up_weight, down_weight, up_a, up_b, down_a, down_b, **rest):
    """Merges the adapters into the weights, as PEFT does."""
    return experts(up_weight=up_weight + up_b @ up_a, down_weight=down_weight + down_b @ down_a, **rest)


def hyper_weights(
    x, phi, bias, scales, iterations=20, eps=1e-6, pre_eps=0.0, sinkhorn_eps=1e-6, post_scale=2.0
):
    n = x.shape[-2]
    normed = rms_norm(up(x).flatten(-2), None, eps)
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        projected = normed @ phi.to(normed.dtype)
    pre, post, matrix = (
        part * scale + added
        for part, scale, added in zip(projected.split([n, n, n * n], -1), scales, bias.split([n, n, n * n]))
    )
    matrix = matrix.unflatten(-1, (n, n)).softmax(-1) + sinkhorn_eps
    for dim in [-2, *[-1, -2] * (iterations - 1)]:
        matrix = matrix / (matrix.sum(dim, keepdim=True) + sinkhorn_eps)
    return pre.sigmoid() + pre_eps, post.sigmoid() * post_scale, matrix


def collapse(x, pre):
    return (pre[..., None] * up(x)).sum(-2).to(x.dtype)


def expand(x, y, post, residual):
    mixed = (residual[..., None] * up(x)[..., None, :, :]).sum(-2)
    return (mixed + post[..., None] * up(y)[..., None, :]).to(x.dtype)


def hyper_connection(x, layer, phi, bias, scales, **options):
    pre, post, residual = hyper_weights(x, phi, bias, scales, **options)
    return expand(x, layer(collapse(x, pre)), post, residual)


def attention_residual(sources, query, weight, eps=1e-6):
    scores = (up(rms_norm(sources, weight, eps)) * query).sum(-1, keepdim=True)
    return (scores.softmax(0) * sources).sum(0).to(sources.dtype)


def multi_token_attention(scores, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, sparse=False):
    causal = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    shares = (
        sparsemax(scores.masked_fill(~causal, -1e4))
        if sparse
        else scores.masked_fill(~causal, -math.inf).softmax(-1)
    )
    earlier = dilation * (weight.shape[2] - 1)
    padded = F.pad(shares, (padding, padding, earlier, 2 * padding - earlier))
    return F.conv2d(padded, weight, bias, stride, 0, dilation, groups).tril()


def neighborhood_attention(query, key, value, kernel_size=7, dilation=1, scale=None):
    positions = torch.arange(query.shape[-2], device=query.device)
    distance = positions[:, None] - positions
    near = (distance.abs() <= kernel_size // 2 * dilation) & (distance % dilation == 0)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    return scores.masked_fill(~near, -math.inf).softmax(-1) @ value


def embedding(indices, weight, padding_idx=None):
    return F.embedding(indices, weight, padding_idx)
