"""Loads a release from the Hub as a new user does, and checks that it is the build that was tested."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import kernels

import project
import release


def load_back(repo: str, build: Path) -> None:
    os.environ.pop("LOCAL_KERNELS", None)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KERNELS_CACHE"] = cache
        published = kernels.get_kernel(repo, version=project.VERSION, trust_remote_code=True)
        # The loader gives the same module twice only for the same id and the same digest.
        tested = kernels.get_local_kernel(build)
    if published is not tested:
        sys.exit(f"v{project.VERSION} of {repo} is {published.__name__} but {build} is {tested.__name__}")
    print(f"Loaded {published.__name__} from v{project.VERSION} of {repo}")


if __name__ == "__main__":
    arguments = release.parser(__doc__).parse_args()
    load_back(arguments.repo, arguments.build)
