"""The workflows and the flake, which run elsewhere, checked as far as they can be here."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
PATHS = sorted((ROOT / ".github" / "workflows").iterdir())
# BaseLoader, because YAML would read the key `on` as True.
WORKFLOWS = {path.stem: yaml.load(path.read_text(encoding="utf-8"), yaml.BaseLoader) for path in PATHS}


def commands(job):
    return [step["run"] for step in job["steps"] if "run" in step]


def test_actionlint_accepts_the_workflows(tool):
    subprocess.run([tool("actionlint"), *PATHS], check=True)


@pytest.mark.parametrize("name", WORKFLOWS)
def test_each_action_is_pinned_to_a_commit(name):
    steps = [step for job in WORKFLOWS[name]["jobs"].values() for step in job["steps"] if "uses" in step]
    assert steps
    assert [step["uses"] for step in steps if not re.search(r"@[0-9a-f]{40}$", step["uses"])] == []


def test_each_pull_request_runs_the_checks():
    assert not WORKFLOWS["test"]["on"]["pull_request"]  # no filter
    assert commands(WORKFLOWS["test"]["jobs"]["test"]) == [".ci/run"]


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_pull_request_reaches_neither_a_secret_nor_our_runner(name):
    workflow = WORKFLOWS[name]
    assert workflow["permissions"] == {"contents": "read"}
    assert set(workflow["on"]) <= {"push", "workflow_dispatch", "pull_request"}
    if "pull_request" in workflow["on"]:
        assert "secrets" not in json.dumps(workflow)
        assert {job["runs-on"] for job in workflow["jobs"].values()} == {"ubuntu-latest"}


def test_one_step_has_the_token_and_only_after_a_tag():
    release = WORKFLOWS["release"]
    assert release["on"] == {"push": {"tags": ["v[0-9]*"]}}
    assert json.dumps(WORKFLOWS).count("secrets") == 1
    publish = release["jobs"]["publish"]
    assert [step["run"] for step in publish["steps"] if "secrets" in json.dumps(step)] == ["make publish"]
    assert (publish["environment"], publish["runs-on"]) == ("hub", "ubuntu-latest")


def test_a_release_runs_the_commands_that_the_manual_gives():
    manual = (ROOT / "docs" / "publishing.md").read_text(encoding="utf-8")
    by_hand = re.findall(
        r"^make .*?(?= *#|$)", manual.partition("### By hand")[2].split("```")[1], re.MULTILINE
    )
    jobs = WORKFLOWS["release"]["jobs"]
    assert WORKFLOWS["release"]["env"].keys() == {"REPO", "TAG"}
    assert [re.sub(r" (REPO|TAG)=\S+", "", line) for line in by_hand] == [
        *commands(jobs["build"]),
        *commands(jobs["publish"]),
    ]


def test_the_flake_hands_the_checkout_to_the_builder(tool, tmp_path):
    """The builder's own flake needs the network, so a function that returns its argument takes its place."""
    expression = """
    let flake = import ./flake.nix;
        call = flake.outputs { self = "self"; kernel-builder.lib.genKernelFlakeOutputs = x: x; };
    in { inherit (flake) inputs; call = call // { path = toString call.path; }; }
    """
    command = [
        tool("nix-instantiate"),
        "--eval",
        "--strict",
        "--json",
        "--store",
        tmp_path,
        "--expr",
        expression,
    ]
    assert json.loads(subprocess.check_output(command, cwd=ROOT)) == {
        "inputs": {"kernel-builder": {"url": "github:huggingface/kernels"}},
        "call": {"self": "self", "path": str(ROOT.resolve())},
    }
