"""Uploads a build to its version's branch on the Hub, atomically: users see the whole release or none of it.

`kernel-builder upload` is not used: it keeps variants that a release dropped, and makes a new version's
branch before there is anything on it.
"""

from __future__ import annotations

import re
import sys

import project
import release

try:
    from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
    from huggingface_hub.errors import (
        HfHubHTTPError,
        HFValidationError,
        OfflineModeIsEnabled,
        RepositoryNotFoundError,
    )
except ImportError as missing:
    sys.exit(f"{sys.executable} cannot publish: {missing}. Install huggingface_hub, or leave out PYTHON=.")

KERNEL = "kernel"
BRANCH = f"v{project.VERSION}"
DRAFT = f"draft-{BRANCH}"  # the loader takes only `v<number>` for a version
MESSAGE = f"Release {project.RELEASE}"

_SET_TOKEN = "Run `hf auth login` or set HF_TOKEN. The release workflow takes it from the secret HF_TOKEN."


def _branch_heads(api: HfApi, repo: str) -> dict[str, str]:
    """The commit at the head of each branch."""
    return {ref.name: ref.target_commit for ref in api.list_repo_refs(repo, repo_type=KERNEL).branches}


def _stale_files(api: HfApi, repo: str, head: str, files: project.Files) -> list[str]:
    """The files in the commit `head` that this release no longer has."""
    present = api.list_repo_files(repo, revision=head, repo_type=KERNEL)
    return sorted(set(present) - set(files) - {".gitattributes"})  # the Hub creates that file


def _replace_files(api: HfApi, repo: str, branch: str, files: project.Files) -> str:
    """Leave exactly `files` on the branch, in one commit, which fails if the branch moves meanwhile."""
    head = _branch_heads(api, repo)[branch]
    operations: list[CommitOperation] = [
        CommitOperationDelete(path) for path in _stale_files(api, repo, head, files)
    ]
    operations += [CommitOperationAdd(path, content) for path, content in files.items()]
    return api.create_commit(
        repo, operations, commit_message=MESSAGE, repo_type=KERNEL, revision=branch, parent_commit=head
    ).oid


def publish(api: HfApi, repo: str, files: project.Files) -> None:
    if get_token() is None:
        sys.exit(f"Publishing needs a Hugging Face token that can write to {repo}. {_SET_TOKEN}")
    api.create_repo(repo, repo_type=KERNEL, exist_ok=True)
    heads = _branch_heads(api, repo)
    if BRANCH in heads:
        commit = _replace_files(api, repo, BRANCH, files)
    else:
        api.create_branch(repo, branch=DRAFT, repo_type=KERNEL, exist_ok=True)
        commit = _replace_files(api, repo, DRAFT, files)
        api.create_branch(repo, branch=BRANCH, revision=commit, repo_type=KERNEL)
    print(f"Published {len(files)} files to {BRANCH} of {repo}, as commit {commit}")

    if DRAFT in _branch_heads(api, repo):
        api.delete_branch(repo, branch=DRAFT, repo_type=KERNEL)
    # The front page shows the newest version, also after a fix to an older one.
    if all(int(name[1:]) <= project.VERSION for name in heads if re.fullmatch(r"v\d+", name)):
        card = CommitOperationAdd("README.md", files["README.md"])
        api.create_commit(repo, [card], commit_message=MESSAGE, repo_type=KERNEL)


def rehearse(api: HfApi, repo: str, files: project.Files) -> None:
    """A dry run: prints what `publish` would do, and only reads from the Hub."""
    try:
        head = _branch_heads(api, repo).get(BRANCH)
    except RepositoryNotFoundError:
        print(f"Would create {repo}, unless it exists and is private")
        head = None
    print(
        f"Would publish {len(files)} files to {'the new branch ' if head is None else ''}{BRANCH} of {repo}"
    )
    for path in [] if head is None else _stale_files(api, repo, head, files):
        print(f"Would delete {path}")


def _advice(error: BaseException, repo: str) -> str:
    if isinstance(error, OfflineModeIsEnabled):
        return "Publishing needs the Hub, and so does a dry run. Unset HF_HUB_OFFLINE."
    if isinstance(error, HFValidationError):
        return f"The Hub allows no repository to be named {repo}. Pass another REPO."
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if status == 401:
        return f"The Hub does not accept the token. Make a new one that can write to {repo}. {_SET_TOKEN}"
    if status in (403, 404):
        return (
            f"The Hub refuses {repo}. Check its spelling, and that the token can write to it. Kernel "
            "repositories need Hugging Face's approval: ask `kernels-community` on the Hub."
        )
    return (
        f"Publishing stopped. {BRANCH} is as it was, or holds this whole release. "
        "Run the command again, once any cause that is named above is mended."
    )


def main() -> None:
    parser = release.parser(__doc__)
    parser.add_argument("--dry-run", action="store_true", help="check the build and only read from the Hub")
    arguments = parser.parse_args()
    try:
        if not re.fullmatch(r"[!-~]*", get_token() or ""):  # the HTTP client's refusal would print the token
            sys.exit(f"The token holds a space or a character that is not ASCII. {_SET_TOKEN}")
        files = release.files(arguments.build, arguments.repo)
        (rehearse if arguments.dry_run else publish)(HfApi(), arguments.repo, files)
    except (Exception, KeyboardInterrupt) as error:  # whatever the cause, the maintainer needs the state
        sys.exit(f"{type(error).__name__}: {error}\n\n{_advice(error, arguments.repo)}")


if __name__ == "__main__":
    main()
