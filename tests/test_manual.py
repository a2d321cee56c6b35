"""The manual's Python runs as written, and every link, file, option and public name in it exists."""

import ast
import inspect
import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import reduce
from pathlib import Path

import pytest

import liger
from support import manual

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CARD.md", *sorted((ROOT / "docs").glob("*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def prose(page):
    return manual.FENCED.sub("", read(page))


def spans(page):
    """The page's inline code spans."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


MAKEFILE = read("Makefile")
RECIPES = dict(re.findall(r"^([a-z-]+):(?!=)(.*\n(?:\t.*\n)*)", MAKEFILE, re.MULTILINE))
PROJECT = tomllib.loads(read("pyproject.toml"))["project"]
PUBLIC = re.findall(r"^liger\.([\w.]+)\(", read("tests/api.txt"), re.MULTILINE)


@pytest.mark.first
def test_the_python_runs(built, tmp_path):
    pages = [built / page.name if page.name == "CARD.md" else page for page in PAGES]  # a template
    manual.run_as_a_user(pages, built, tmp_path)


@each_page
def test_each_block_is_of_a_kind_that_is_checked(page):
    found = manual.blocks(page)
    assert 2 * len(found) == read(page).count("```")
    assert {block.language for block in found} <= {"python", "sh", "text"}


def options_of(target):
    """The command-line options that the script behind a make target declares."""
    recipe = RECIPES[target]
    if "-m pytest" in recipe:
        sources = ["tests/conftest.py"]
    elif module := re.search(r"-m ([\w.]+)", recipe):
        stem = module[1].replace(".", "/")
        sources = [f"tests/{stem}.py", f"{stem}/__main__.py"]
    else:
        sources = re.findall(r"\S+\.py", recipe)
    text = "".join(read(source) for source in sources if (ROOT / source).exists())
    return {"--help", *re.findall(r'add_?(?:argument|option)\(\s*"(--[\w-]+)"', text)}


def check_command(line):
    program, *words = shlex.split(line, comments=True)
    if program == "make":
        variables = dict(word.split("=", 1) for word in words if "=" in word)
        targets = [word for word in words if "=" not in word]
        assert set(targets) <= RECIPES.keys(), line
        assert all(re.search(rf"\$[($]{name}\b|\$\(if \$\({name}\)", MAKEFILE) for name in variables), line
        for option in re.findall(r"--[\w-]+", variables.get("ARGS", "")):
            assert all(option in options_of(target) for target in targets), line
    elif program == "pip":
        assert set(re.findall(r"\.\[(\w+)\]", line)) <= PROJECT["optional-dependencies"].keys(), line
    for word in (program, *words):
        if re.fullmatch(r"(\.ci|benchmarks|docs|examples|packaging|tests|torch-ext)/[\w./-]*", word):
            assert (ROOT / word).exists(), line


@each_page
def test_its_targets_options_and_files_exist(page):
    scripts = [block.text for block in manual.blocks(page) if block.language == "sh"]
    inline = [span for span in spans(page) if re.match(r"make |pip |[\w.-]+/\S*$", span)]
    for line in filter(None, [*"".join(scripts).splitlines(), *inline]):
        check_command(line)


@pytest.mark.parametrize(
    "line",
    [
        "make dmeo",
        "make publish RPEO=x",
        "make demo ARGS=--suites",
        "pip install .[x]",
        "python examples/x.py",
    ],
)
def test_a_wrong_command_is_noticed(line):
    with pytest.raises(AssertionError):
        check_command(line)


@each_page
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}, anchor


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", read("README.md"), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[2:]


def test_the_api_page_has_each_public_name_under_its_module():
    sections = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", prose("docs/api.md"), re.M | re.S))
    modules = r"liger\.nn\.functional|liger\.(?:functional|layers|nn)|liger"
    names = [re.fullmatch(rf"({modules})\.(\w+)(?:\.\w+)?", f"liger.{name}").groups() for name in PUBLIC]
    assert len(names) > 100
    assert [(m, name) for m, name in names if not re.search(rf"`{name}[`(]", sections[m])] == []


def test_the_manual_has_each_argument_of_the_functions():
    functions = [getattr(liger.functional, name) for name in liger.functional.__all__]
    arguments = {
        name for function in (liger.apply, *functions) for name in inspect.signature(function).parameters
    }
    words = set(re.findall(r"\w+", " ".join([*spans("docs/api.md"), *spans("docs/apply.md")])))
    assert arguments - words == set()


def test_the_api_pages_signatures_are_the_real_ones():
    """Checks those in a table's first column. A signature may leave out defaults, and may end in `...`."""
    rows = re.findall(r"^\| `(\w+)\(([^`]*)\)` \|", read("docs/api.md"), re.MULTILINE)
    assert len(rows) > 20
    for name, shown in rows:
        (path,) = {name, f"functional.{name}"} & set(PUBLIC)
        real = inspect.signature(reduce(getattr, path.split("."), liger)).parameters
        parts = [part.partition("=") for part in shown.split(", ") if part not in ("", "...")]
        positional = [
            part[0] for part in parts[: next((i for i, p in enumerate(parts) if p[0] == "*"), None)]
        ]
        assert positional == list(real)[: len(positional)], name
        for argument, _, default in parts:
            assert argument == "*" or argument in real, name
            assert not default or ast.literal_eval(default) == real[argument].default, name


def test_the_oldest_versions_are_those_that_ci_runs():
    stated = dict(re.findall(r"^\| (\w+) \| ([\d.]+) \|", read("docs/models.md"), re.MULTILINE))
    assert stated == dict(re.findall(r"^(\w+)==([\d.]+)", read("requirements-oldest.txt"), re.MULTILINE))
    declared = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["transformers"]]
    floors = dict(re.fullmatch(r"(\w+)(?:\[\w+\])?>=([\d.]+)", line).groups() for line in declared)
    assert floors.items() <= stated.items()
    assert re.search(r"^make .*test-oldest", read(".ci/run"), re.MULTILINE)


def test_the_demo_installs_its_own_requirements_only():
    """`--always-make` shows the installation even where .venv is up to date."""
    environment = {"PATH": os.environ["PATH"]}  # an outer `make test PYTHON=...` passes its variables down
    command = ["make", "--dry-run", "--always-make", "demo"]
    commands = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert re.findall(r" -r (\S+)", commands) == ["requirements-demo.txt"]

    installed = set(re.findall(r"^\w+", read("requirements-demo.txt"), re.MULTILINE))
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", read("examples/finetune.py"), re.MULTILINE))
    assert imported - installed - sys.stdlib_module_names == {"datasets"}  # which TRL depends on
    assert not installed & set(re.findall(r"^(\w+)\S*==", read("requirements.txt"), re.MULTILINE))
