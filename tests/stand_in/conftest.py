import pytest


@pytest.fixture
def stand_in(reference_device):
    """`import liger_kernel` gives our code, on the PyTorch path."""
    from support.replacement import replaced

    with replaced():
        yield


@pytest.fixture
def built_logits(monkeypatch):
    """Grows whenever lazy logits are computed."""
    from liger.integrations.head.call import HeadCall

    calls, compute = [], HeadCall.compute
    monkeypatch.setattr(HeadCall, "compute", lambda self, finish: calls.append(self) or compute(self, finish))
    return calls
