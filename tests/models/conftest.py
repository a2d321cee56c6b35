import pytest


@pytest.fixture(autouse=True)
def _no_default_kernels(monkeypatch):
    """On a GPU the default mapping would download other people's kernels.

    With it empty, kernelizing again still resets every named layer.
    """
    monkeypatch.setattr("transformers.integrations.hub_kernels._KERNEL_MAPPING_CACHE", {})


@pytest.fixture
def pretrained(tmp_path, triton_device):
    """Loads a small Llama with `from_pretrained`, as a user would, from a folder of its own."""
    import transformers

    from support import models

    models.small("llama").save_pretrained(tmp_path)
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(
        triton_device
    )
