"""Writes what kernel-builder would, with the standard library alone: the variants and the card."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

import project


def card() -> bytes:
    """`CARD.md` is a Jinja template to the builder. It keeps to these variables, so no engine is needed."""
    values = {"repo_id": project.REPO_ID, "version": str(project.VERSION), "license": project.LICENSE.lower()}
    template = (project.ROOT / "CARD.md").read_text(encoding="utf-8")
    return re.sub(r"\{\{ (\w+) \}\}", lambda found: values[found[1]], template).removesuffix("\n").encode()


def build(out: Path) -> None:
    here = Path(__file__).parent
    files = {
        **project.sources(),
        "_ops.py": (here / "_ops.py").read_bytes(),
        f"{project.NAME}/__init__.py": (here / "_compat.py").read_bytes(),
    }
    unique_id, digest = project.unique_id(files), project.digest(files)

    project.remove_variants(out)
    for backend in project.BACKENDS:
        metadata = {
            "name": project.NAME,
            "id": f"_{project.NAME}_{backend}_{unique_id}",
            "version": project.VERSION,
            "license": project.LICENSE,
            "python-depends": [],
            "backend": {"type": backend},
            "digest": digest,
        }
        variant = out / f"torch-{backend}"
        project.write(variant, {**files, "metadata.json": json.dumps(metadata, indent=2).encode()})
        print(variant)
    project.write(out, {"CARD.md": card()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=project.ROOT / "build")
    build(parser.parse_args().out)
