import pytest


@pytest.fixture
def pretrained(tmp_path, triton_device, monkeypatch):
    """Loads a small Llama with `from_pretrained`, as a user would, from a folder of its own."""
    import transformers
    from transformers.integrations import hub_kernels

    from support import models

    # On a GPU the default mapping would download other people's kernels. With it empty,
    # kernelizing again still resets every named layer, which is what these tests are about.
    monkeypatch.setattr(hub_kernels, "_KERNEL_MAPPING_CACHE", {})
    models.small("llama").save_pretrained(tmp_path)
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(
        triton_device
    )
