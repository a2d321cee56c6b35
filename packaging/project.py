"""The project's metadata and source files, for the other packaging scripts. Standard library only."""

from __future__ import annotations

import base64
import hashlib
import shutil
import sys
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def _toml_value(file: str, key: str) -> Any:
    """The value of a dotted key in a TOML file. Exits with a message if it cannot be read."""
    try:
        value = tomllib.loads((ROOT / file).read_text(encoding="utf-8"))
        for part in key.split("."):
            value = value[part]
    except KeyError:
        sys.exit(f"{file} has no {key}")
    except (OSError, ValueError) as error:
        sys.exit(f"{file} cannot be read: {error}")
    return value


NAME: str = _toml_value("build.toml", "general.name")
VERSION: int = _toml_value("build.toml", "general.version")
LICENSE: str = _toml_value("build.toml", "general.license")
BACKENDS: list[str] = _toml_value("build.toml", "general.backends")
REPO_ID: str = _toml_value("build.toml", "general.hub.repo-id")
RELEASE: str = _toml_value("pyproject.toml", "project.version")

Files = dict[str, bytes]


def read(folder: Path, pattern: str = "*") -> Files:
    """The files below `folder` by their relative paths, without bytecode."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.rglob(pattern))
        if path.is_file() and path.suffix != ".pyc"
    }


def write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def sources() -> Files:
    return read(ROOT / "torch-ext" / NAME, "*.py")


def unique_id(*contents: object) -> str:
    """A hash for the end of a build's id. The id is the module's name, so it must change with the code."""
    return hashlib.sha256(repr((VERSION, contents)).encode()).hexdigest()[:7]


def digest(files: Files) -> dict[str, object]:
    """The entry of `metadata.json` against which the loader checks a variant's other files."""
    hashes = {name: base64.b64encode(hashlib.sha256(files[name]).digest()).decode() for name in sorted(files)}
    return {"algorithm": "sha256", "files": hashes}


def remove_variants(build: Path) -> None:
    for variant in build.glob("torch-*"):
        shutil.rmtree(variant)
