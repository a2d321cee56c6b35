"""In place of liger-kernel, where `Trainer` hands the model over before it is itself complete."""

import pytest

import liger
from support.replacement import replaced
from support.trl_runs import train, trainer


@pytest.mark.filterwarnings("ignore:liger's head is not used.*DPOTrainer")
@pytest.mark.filterwarnings("ignore:TRL found no liger-kernel")
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_use_liger_kernel(kind, tmp_path, reference_device):
    expected = train(trainer(kind, tmp_path, reference_device))
    with replaced():
        ours = trainer(kind, tmp_path, reference_device, use_liger_kernel=True)
        found = train(ours)
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in found] == pytest.approx([step[name] for step in expected], rel=1e-3)
    assert "train" not in vars(ours)
    wanted = {"fusions", "fused_linear_cross_entropy", "unpad"} if kind == "SFT" else {"fusions"}
    for model in filter(None, (ours.model, getattr(ours, "ref_model", None))):
        assert {entry.op for entry in liger.report(model).swapped} >= wanted, liger.report(model)
