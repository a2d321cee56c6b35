"""`make test-legacy` runs this folder, on transformers 4.57 with the TRL and the PEFT of its time."""

from importlib.metadata import version

if not version("transformers").startswith("4."):
    collect_ignore_glob = ["test_*.py"]
