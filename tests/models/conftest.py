import pytest


@pytest.fixture
def pretrained(tmp_path, triton_device):
    """Loads a small Llama with `from_pretrained`, as a user would, from a folder of its own."""
    import transformers

    from support import models

    models.small("llama").save_pretrained(tmp_path)
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(
        triton_device
    )
