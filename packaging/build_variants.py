"""Writes the build variants and the Hub card as kernel-builder would, using only the standard library."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

import project


def card() -> bytes:
    """Fills in `CARD.md`, kernel-builder's Jinja template. It has only variables, so a regex will do."""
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
