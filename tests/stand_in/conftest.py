import pytest


@pytest.fixture
def stand_in(reference_device):
    """`import liger_kernel` gives our code, on the PyTorch path."""
    from support.replacement import replaced

    with replaced():
        yield
