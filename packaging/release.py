"""The files of a release, by their paths in the Hub repository."""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path

import project

_REBUILD = "Build again with `make release-build`."


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments that name a release: where it goes, and which build it is."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("repo", type=_repo_id, help="the Hub repository, as owner/name")
    arguments.add_argument("--build", type=Path, default=project.ROOT / "build")
    return arguments


def _repo_id(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text):
        raise argparse.ArgumentTypeError(
            f"got {text!r}, expected REPO=owner/name. The release workflow reads the variable HUB_REPO."
        )
    return text


def _checked_variant(folder: Path) -> project.Files:
    """The files of one build variant. Exits unless its version and its digest are right."""
    files = project.read(folder)
    try:
        metadata = json.loads(files["metadata.json"])
        version = metadata["version"]
    except (ValueError, KeyError, TypeError):
        sys.exit(f"{folder / 'metadata.json'} is not JSON with a version. {_REBUILD}")
    if version != project.VERSION:
        sys.exit(f"{folder} is version {version} but build.toml has {project.VERSION}. {_REBUILD}")
    hashed = {name: content for name, content in files.items() if not name.startswith("metadata.json")}
    if metadata.get("digest") != project.digest(hashed):
        sys.exit(f"{folder} does not match its digest, so the loader would refuse it. {_REBUILD}")
    return files


def files(build: Path, repo: str) -> project.Files:
    """The release's files. Exits if the build lacks a variant, which publishing would delete from the Hub."""
    found = sorted(path.parent.name for path in build.glob("torch-*/metadata.json"))
    declared = sorted(f"torch-{backend}" for backend in project.BACKENDS)
    if found != declared:
        sys.exit(f"{build} has the variants {found} but build.toml declares {declared}. {_REBUILD}")
    if not (build / "CARD.md").is_file():
        sys.exit(f"{build} has no CARD.md. {_REBUILD}")

    release = {
        "README.md": (build / "CARD.md").read_bytes().replace(project.REPO_ID.encode(), repo.encode()),
        "LICENSE": (project.ROOT / "LICENSE").read_bytes(),
    }
    for name, content in project.read(project.ROOT / "benchmarks", "benchmark*.py").items():
        release[f"benchmarks/{name}"] = content
    for variant in found:
        for name, content in _checked_variant(build / variant).items():
            release[f"build/{variant}/{name}"] = content
    return release
