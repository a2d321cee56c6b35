"""Refuses a release whose tag, pyproject.toml and build.toml disagree on the version."""

from __future__ import annotations

import argparse
import sys

import project


def check(tag: str) -> None:
    if tag != f"v{project.RELEASE}":
        sys.exit(
            f"TAG is {tag!r} but pyproject.toml has version {project.RELEASE}, expected 'v{project.RELEASE}'"
        )
    major = project.RELEASE.partition(".")[0]
    if major != str(project.VERSION):
        sys.exit(f"build.toml has version {project.VERSION} but the release is {tag}, expected {major}")
    print(f"{tag} goes to the branch v{project.VERSION}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag")
    check(parser.parse_args().tag)
