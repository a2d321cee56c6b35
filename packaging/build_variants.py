"""Writes the variants that the `kernels` loader reads, with the standard library alone."""

from __future__ import annotations

import argparse
import hashlib
import json
import shutil
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def build(out: Path) -> list[Path]:
    general = tomllib.loads((ROOT / "build.toml").read_text(encoding="utf-8"))["general"]
    package = ROOT / "torch-ext" / general["name"]
    files = {path.relative_to(package).as_posix(): path.read_bytes() for path in package.rglob("*.py")}
    files["_ops.py"] = (ROOT / "packaging" / "_ops.py").read_bytes()
    # The id names the module in `sys.modules`, so other code must get another id.
    fingerprint = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:7]

    for stale in out.glob("torch-*"):
        shutil.rmtree(stale)
    variants = []
    for backend in general["backends"]:
        variant = out / f"torch-{backend}"
        for name, content in files.items():
            (variant / name).parent.mkdir(parents=True, exist_ok=True)
            (variant / name).write_bytes(content)
        metadata = {
            "name": general["name"],
            "id": f"_{general['name']}_{backend}_{fingerprint}",
            "version": general["version"],
            "license": general["license"],
            "python-depends": [],
            "backend": {"type": backend},
        }
        (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")
        variants.append(variant)
    return variants


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build")
    for written in build(parser.parse_args().out):
        print(written)
