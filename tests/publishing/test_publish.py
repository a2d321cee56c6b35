"""`make publish` against the stand-in Hub: what it leaves there, and what it says when it cannot."""

import runpy
import sys

import kernels
import pytest

REPO = "REPO=org/liger"
PACKAGE = "torch-ext/liger"


def load(version):
    return kernels.get_kernel("org/liger", version=version, trust_remote_code=True)


def writes(hub):
    return [request for request in hub.requests if not request.startswith(("GET", "HEAD"))]


def mark(checkout, value):
    """Make the next build one that can be told from the last."""
    with (checkout.path / PACKAGE / "__init__.py").open("a") as file:
        file.write(f"MARK = {value!r}\n")


@pytest.mark.long
def test_a_second_release_leaves_no_stale_file(hub, checkout):
    dropped = [checkout.path / PACKAGE / "dropped.py", checkout.path / "benchmarks" / "benchmark_dropped.py"]
    for path in dropped:
        path.write_text("# only in the first release\n")
    checkout.make("build", "publish", REPO)
    repository = hub.repositories["org/liger"]
    first = set(repository.files("v1"))
    stale = {path for path in first if "dropped" in path or "torch-cann" in path}
    assert {
        "benchmarks/benchmark_dropped.py",
        "build/torch-cpu/dropped.py",
        "build/torch-cann/_ops.py",
    } < stale
    assert not hasattr(load(1), "MARK")

    for path in dropped:
        path.unlink()
    checkout.edit("build.toml", '"cann", ', "")
    mark(checkout, "second")
    hub.requests.clear()
    said = checkout.make("build", "publish", REPO, "DRY_RUN=1", token=None)
    assert {line.removeprefix("Would delete ") for line in said.splitlines() if "delete" in line} == stale
    assert not writes(hub)

    checkout.make("publish", REPO)
    assert set(repository.files("v1")) == first - stale
    assert len(repository.history["v1"]) == 2  # users saw nothing between the two
    assert load(1).MARK == "second"


@pytest.mark.long
def test_version_2_leaves_version_1_loadable(hub, checkout, trains):
    mark(checkout, 1)
    checkout.make("build", "publish", REPO)
    checkout.edit("build.toml", "version = 1", "version = 2")
    mark(checkout, 2)
    checkout.make("build", "publish", REPO)
    versions = [load(1), load(2)]
    assert [version.MARK for version in versions] == [1, 2]
    for version in versions:
        exec(trains, {"liger": version})

    checkout.edit("build.toml", "version = 2", "version = 1")
    mark(checkout, "a fix to 1")
    checkout.make("build", "publish", REPO)
    repository = hub.repositories["org/liger"]
    assert (load(1).MARK, load(2).MARK) == ("a fix to 1", 2)
    assert b"version=2" in repository.files("main")["README.md"]
    assert sorted(repository.history) == ["main", "v1", "v2"]


def test_an_upload_that_is_cut_off_leaves_the_last_release_whole(hub, checkout):
    mark(checkout, "last")
    checkout.make("build", "publish", REPO)
    repository = hub.repositories["org/liger"]
    card = repository.files("main")["README.md"]

    mark(checkout, "next")
    checkout.edit("CARD.md", "# liger", "# liger, improved")
    hub.cut = "POST .*/commit/v1"
    assert "Run the command again" in checkout.make("build", "publish", REPO, fails=True)
    assert load(1).MARK == "last"
    assert repository.files("main")["README.md"] == card

    hub.cut = None
    checkout.make("publish", REPO)
    assert load(1).MARK == "next"
    assert b"improved" in repository.files("main")["README.md"]


@pytest.mark.long
def test_a_new_version_appears_only_when_it_is_whole(hub, checkout):
    checkout.make("build")
    for hub.cut in ("POST .*/commit/.*", "POST .*/branch/v1"):
        checkout.make("publish", REPO, fails=True)
        with pytest.raises(ValueError, match="Version 1 not found"):
            load(1)

    hub.cut = "DELETE .*"
    checkout.make("publish", REPO, fails=True)
    assert load(1) is kernels.get_local_kernel(checkout.path / "build")

    hub.cut = None
    checkout.make("publish", REPO)
    repository = hub.repositories["org/liger"]
    assert {branch: len(heads) for branch, heads in repository.history.items()} == {"main": 2, "v1": 1}


@pytest.mark.parametrize(
    ("repo", "token", "advice"),
    [
        ("org/liger", None, "needs a Hugging Face token that can write to org/liger. Run `hf auth login`"),
        ("org/liger", "hf_revoked", "does not accept the token. Make a new one"),
        ("stranger/liger", "hf_stand_in", "need Hugging Face's approval"),
        ("org/liger", "hf_revoked…", "a character that is not ASCII"),
        ("org/liger.git", "hf_stand_in", "allows no repository to be named org/liger.git"),
        ("", "hf_stand_in", "expected REPO=owner/name"),
    ],
)
def test_a_refusal_says_what_to_do(repo, token, advice, hub, checkout, built):
    said = checkout.make("publish", f"REPO={repo}", f"BUILD={built}", token=token, fails=True)
    assert advice in said
    assert "hf_revoked" not in said
    assert not hub.repositories


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("HF_HUB_OFFLINE=1", "Unset HF_HUB_OFFLINE"),
        (f"PYTHON={sys.executable} -S", "Install huggingface_hub"),
    ],
    ids=["offline", "without the client"],
)
def test_a_machine_that_cannot_publish_says_why(setting, advice, hub, checkout, built):
    assert advice in checkout.make("publish", REPO, f"BUILD={built}", setting, fails=True)
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "complaint"), [("build/CARD.md", "has no CARD.md"), ("LICENSE", "No such file or directory")]
)
def test_a_missing_file_is_named(name, complaint, hub, checkout):
    checkout.make("build")
    (checkout.path / name).unlink()
    assert complaint in checkout.make("publish", REPO, fails=True)
    assert not hub.requests


def test_a_dry_run_creates_nothing(hub, checkout, built):
    said = checkout.make("publish", REPO, f"BUILD={built}", "DRY_RUN=1")
    assert "Would create org/liger" in said
    assert "the new branch v1" in said
    assert not writes(hub)


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("build/torch-rocm/layers.py", "import", "import ", "does not match its digest"),
        ("build/torch-cpu/metadata.json", "{", "", "metadata.json is not JSON"),
        ("build.toml", "[general]", "[general", "build.toml cannot be read"),
        ("build.toml", "repo-id", "repo", "build.toml has no general.hub.repo-id"),
        ("build.toml", "version = 1", "version = 2", "is version 1 but build.toml has 2"),
        ("build.toml", '"cann"', '"cann", "neuron"', "but build.toml declares"),
    ],
)
def test_a_build_that_is_changed_old_or_partial_is_not_published(name, old, new, complaint, hub, checkout):
    checkout.make("build")
    checkout.edit(name, old, new)
    assert complaint in checkout.make("publish", REPO, fails=True)
    assert not hub.requests


def test_the_tag_must_agree_with_both_versions(checkout):
    checkout.edit("pyproject.toml", '\nversion = "', '\nversion = "1.2.3"\nformer = "')
    assert "branch v1" in checkout.make("check-tag", "TAG=v1.2.3")
    for tag in ("v1.2.4", "1.2.3", "v1", ""):
        assert "expected 'v1.2.3'" in checkout.make("check-tag", f"TAG={tag}", fails=True)
    checkout.edit("pyproject.toml", "1.2.3", "2.0.0")
    assert "build.toml has version 1" in checkout.make("check-tag", "TAG=v2.0.0", fails=True)


@pytest.mark.long
def test_loading_back_tells_the_published_build_from_another(hub, checkout, monkeypatch):
    mark(checkout, "published")
    checkout.make("build", "publish", REPO)
    assert "Loaded _liger_" in checkout.make("load-back", REPO, "LOCAL_KERNELS=org/liger=nowhere", token=None)
    mark(checkout, "not published")
    checkout.make("build")
    # In this process, which has imported torch already.
    monkeypatch.syspath_prepend(checkout.path / "packaging")
    monkeypatch.setenv("KERNELS_CACHE", "")  # so that what the script sets is undone
    load_back = runpy.run_path(checkout.path / "packaging" / "load_back.py")["load_back"]
    with pytest.raises(SystemExit, match=r"is _liger_\w+ but .*build is _liger_"):
        load_back("org/liger", checkout.path / "build")
