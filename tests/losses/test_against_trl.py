"""Our modules against the objectives inside TRL's trainers, on one batch of a small model."""

from types import SimpleNamespace

import pytest
import torch

from liger import nn
from support.objectives import DPO_TYPES, GRPO_TYPES, inputs_for, through_module
from support.trl_runs import trainer

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("reference_device")


def head_of(model, batch):
    hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    return hidden[:, :-1], model.lm_head.weight


def labels_of(batch):
    return batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)[:, 1:]


def assert_same_loss(ours, theirs, model):
    weights = [model.lm_head.weight, model.model.embed_tokens.weight]
    found, expected = ((loss, *torch.autograd.grad(loss, weights)) for loss in (ours, theirs))
    assert expected[1].any()
    for a, b in zip(found, expected):
        assert (a - b).norm() <= 1e-4 * b.norm()


@pytest.fixture(scope="module")
def dpo(tmp_path_factory):
    return trainer(
        "DPO", tmp_path_factory.mktemp("dpo"), CPU, label_smoothing=0.1, per_device_train_batch_size=4
    )


@pytest.mark.parametrize("loss_type", DPO_TYPES)
def test_dpo(loss_type, dpo):
    batch, dpo.loss_types = next(iter(dpo.get_train_dataloader())), [loss_type]
    (x, weight), reference = head_of(dpo.model, batch), head_of(dpo.ref_model, batch)
    module = nn.LigerFusedLinearDPOLoss(loss_type=loss_type, label_smoothing=0.1)
    ours, metrics = module(weight, x, labels_of(batch), None, *reference)
    assert_same_loss(ours, dpo._compute_loss(dpo.model, batch, False), dpo.model)
    assert metrics[5].mean().item() == pytest.approx(dpo._metrics["eval"]["rewards/chosen"][-1], abs=1e-5)


def test_kto(tmp_path):
    kto = trainer("KTO", tmp_path, CPU, per_device_train_batch_size=4)
    kto.ref_model.lm_head.weight.data *= 2  # surer of itself, so that the KL is not clamped to 0
    batch = next(iter(kto.get_train_dataloader()))
    theirs = kto._compute_loss(kto.model, batch, False)
    (kl,) = (metrics["kl"][-1] for metrics in kto._metrics.values() if "kl" in metrics)
    assert kl > 0
    arguments = (labels_of(batch), None, batch["label"], *head_of(kto.ref_model, batch), None, kl)
    ours, _ = nn.LigerFusedLinearKTOLoss(use_ref_model=True)(*head_of(kto.model, batch), *arguments)
    assert_same_loss(ours, theirs, kto.model)


@pytest.mark.parametrize("name", ["cpo", "simpo", "orpo"])
@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_the_losses_without_a_reference(name):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    smoothing = {} if name == "orpo" else {"label_smoothing": 0.1}
    loss, metrics = through_module(name, compute_nll_loss=False, beta=0.4, **smoothing)(**inputs_for(name))
    options = SimpleNamespace(
        beta=0.4, alpha=0.0, simpo_gamma=0.5, loss_type="simpo" if name == "simpo" else "sigmoid",
        accelerator=SimpleNamespace(device=CPU), **smoothing,
    )  # fmt: skip
    theirs = ORPOTrainer.odds_ratio_loss if name == "orpo" else CPOTrainer.cpo_loss
    losses, *expected = theirs(options, *metrics[:2])
    torch.testing.assert_close((loss, *metrics[5:]), (losses.mean().abs(), *expected))


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    options = {
        "beta": 0.2,
        "temperature": 0.9,
        "epsilon_high": 1.1,
        "delta": 2.5,
        "top_entropy_quantile": 0.5,
    }
    return trainer("GRPO", tmp_path_factory.mktemp("grpo"), CPU, use_bias_correction_kl=True, **options)


@pytest.mark.parametrize(
    ("loss_type", "level"),
    [*((name, "token") for name in GRPO_TYPES), ("grpo", "sequence"), ("luspo", "sequence")],
)
def test_grpo(loss_type, level, grpo):
    """With an inference engine whose ratio is masked out for some tokens."""
    ids = torch.randint(3, 96, (4, 7))
    mask, everything = (torch.arange(5) < torch.tensor([[5], [3], [4], [2]])).long(), torch.ones_like(ids)
    x, weight = head_of(grpo.model.eval(), {"input_ids": ids, "attention_mask": everything})
    logp = (x[:, 1:] @ weight.T / 0.9).log_softmax(-1).gather(-1, ids[:, 2:, None])[..., 0].detach()
    old, ref, sampled = (logp + 0.4 * torch.randn_like(logp) for _ in range(3))
    engine = (old - sampled).exp()
    engine[engine > 2] = 0
    given = {"old_per_token_logps": old, "ref_per_token_logps": ref, "num_items_in_batch": torch.tensor(20)}
    advantages = torch.tensor([1.0, -2.0, 0.5, -0.3])

    module = nn.LigerFusedLinearGRPOLoss(
        0.2, loss_type=loss_type, importance_sampling_level=level, temperature=0.9, epsilon_high=1.1,
        delta=2.5, max_completion_length=5, top_entropy_quantile=0.5, use_bias_correction_kl=True,
    )  # fmt: skip
    ours, (kl, clipped) = module(
        x[:, 1:], weight, ids[:, 2:], mask, advantages, vllm_is_ratio=engine, **given
    )

    vars(grpo).update(
        loss_type=loss_type, importance_sampling_level=level, use_vllm=True,
        vllm_importance_sampling_correction=True, vllm_importance_sampling_mode="token_mask",
        vllm_importance_sampling_clip_min=None, vllm_importance_sampling_clip_max=2.0,
    )  # fmt: skip
    batch = {"prompt_ids": ids[:, :2], "prompt_mask": everything[:, :2], "completion_ids": ids[:, 2:]}
    batch.update(given, completion_mask=mask, advantages=advantages, sampling_per_token_logps=sampled)
    assert_same_loss(ours, grpo._compute_loss(grpo.model, batch), grpo.model)
    logged = {name: values[-1] for name, values in grpo._metrics["eval"].items()}
    assert kl.item() == pytest.approx(logged["kl"], rel=1e-4)
    if level == "token" and loss_type not in ("sapo", "vespo"):
        key = "cispo_clip_ratio" if loss_type == "cispo" else "clip_ratio/region_mean"
        assert clipped.item() == pytest.approx(logged[key])
