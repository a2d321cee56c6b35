"""Builds the variants and the card with Hugging Face's kernel-builder, without Nix."""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import project


def without_edition(config: str) -> str:
    """`build.toml` without its `edition` key, which kernel-builder 0.16.2 predates and refuses."""
    return re.sub(r"^edition *=.*\n", "", config, flags=re.MULTILINE)


def build(builder: Path, out: Path) -> None:
    sources = project.sources()
    builder_version = subprocess.check_output([builder, "--version"])
    steps: list[list[str | Path]] = [
        [builder, "check-config"],
        [builder, "create-pyproject", "--unique-id", project.unique_id(sources, builder_version)],
        [sys.executable, "setup.py", "--quiet", "build_kernel"],
        [builder, "hash"],
        [builder, "check-builds"],
        [builder, "fill-card", ".", "build/CARD.md"],
    ]
    # In a copy, because the builder writes a pyproject.toml of its own, and `_ops.py` among the sources.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        project.write(copy / "torch-ext" / project.NAME, sources)
        config = without_edition((project.ROOT / "build.toml").read_text(encoding="utf-8"))
        project.write(copy, {"build.toml": config.encode()})
        shutil.copy(project.ROOT / "CARD.md", copy)
        for step in steps:
            subprocess.run(step, cwd=copy, check=True)
        project.remove_variants(out)
        project.write(out, project.read(copy / "build"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builder", type=Path, help="the kernel-builder executable")
    parser.add_argument("--out", type=Path, default=project.ROOT / "build")
    arguments = parser.parse_args()
    build(arguments.builder.resolve(), arguments.out)
