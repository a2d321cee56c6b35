"""Runs liger-kernel's own op and loss tests against the stand-in: `make test-liger-kernel`.

As a script it starts pytest, and then counts the outcomes by the rows of docs/liger-kernel.md. It fails if a
case belongs to no row. As a plugin of that pytest, it installs the stand-in and records each outcome.
"""

import argparse
import ast
import hashlib
import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from support.differences import ONLY_THE_DTYPE, row_of

SETTINGS = "LIGER_KERNEL_TESTS"
FOLDERS = ("test/transformers", "test/chunked_loss")
#: The first two load liger-kernel's own code by its path. The others test its helpers and its model patches.
LEFT_OUT = (
    "fused_linear_scaled_cross_entropy fused_linear_selected_log_probs "
    "ascend_runtime_rows auto_model device_context flex_attention llama4 model_output_compat monkey_patch "
    "muse_glimmer trainer_integration transformers utils"
).split()
#: The tests' PyTorch references call these, and no test is about them. They come from the distribution.
FOR_REFERENCES = {
    "chunked_loss.fused_linear_ppo": "LigerFusedLinearPPOBase._compute_dapo_normalizer",
    "chunked_loss.grpo_loss": "get_gamma_weights",
}
LACKS = re.compile(r"lacks (liger_kernel[\w.]*)|<module '(liger_kernel[\w.]*)'.*> has no attribute '(\w+)'")


class Lacking(ModuleType):
    """Takes the place of a name that we lack, so that only the cases that use it fail, not their file."""

    def __getattr__(self, name):
        if name.startswith("__") or name in ("pytestmark", "_pytestfixturefunction", "_is_coroutine"):
            raise AttributeError(name)
        return Lacking(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise ImportError(f"liger lacks {self.__name__}")

    __getitem__ = __call__


class Placeholders:
    def __init__(self, paths):
        self.paths = paths

    def find_spec(self, name, path=None, target=None):
        package, _, rest = name.partition(".")
        lacking = package == "liger_kernel" and rest not in self.paths
        return ModuleSpec(name, self, is_package=True) if lacking else None

    def create_module(self, spec):
        return Lacking(spec.name)

    def exec_module(self, module):
        pass


def install(cache):
    import liger

    with mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):  # a folder of its own, since we add to it
        liger.replace_liger_kernel()
        path = os.environ["PYTHONPATH"]
    os.environ["PYTHONPATH"] = path
    add_what_the_tests_need()
    with open(sys.modules["liger_kernel"].__file__, "a", encoding="utf-8") as file:  # for spawned processes
        file.write(f"import {__name__}\n{__name__}.add_what_the_tests_need()\n")


def add_what_the_tests_need():
    import torch

    from liger.integrations.stand_in import table

    source = Path(json.loads(os.environ[SETTINGS])["source"])
    sys.meta_path.insert(0, Placeholders(table.PATHS))
    # What the tests ask about the machine computes nothing, and comes from the distribution.
    spec = importlib.util.spec_from_file_location("liger_kernel.utils", source / "src/liger_kernel/utils.py")
    sys.modules[spec.name] = sys.modules["liger_kernel"].utils = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    for path, name in FOR_REFERENCES.items():
        owner, (*classes, name) = importlib.import_module(f"liger_kernel.{path}"), name.split(".")
        for attribute in classes:
            owner = vars(owner).setdefault(attribute, getattr(owner, attribute))
        tree = ast.parse((source / "src/liger_kernel" / f"{path.replace('.', '/')}.py").read_text("utf-8"))
        (function,) = (
            node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name
        )
        names = {"torch": torch, "math": math}
        exec(f"from __future__ import annotations\n{ast.unparse(function)}", names)
        setattr(owner, name, names[name])


def write(out, case, outcome, error=""):
    with open(out, "a", encoding="utf-8") as file:
        file.write(json.dumps({"case": case, "outcome": outcome, "error": error[:600]}) + "\n")


class Plugin:
    def __init__(self, settings):
        self.settings, self.has_rounded = settings, False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        """`allclose` refuses our fp32 loss beside a 16-bit one. Round it, so that the gradients are checked.

        The case still counts as failed, with the error `ONLY_THE_DTYPE`.
        """
        import torch

        def allclose(a, b, *args, stock=torch.allclose, **kwargs):
            narrow, wide = sorted((a.dtype, b.dtype), key=lambda dtype: dtype.itemsize)
            if narrow.itemsize == 2 and wide == torch.float32 and a.dim() < 2:
                self.has_rounded, a, b = True, a.to(narrow), b.to(narrow)
            return stock(a, b, *args, **kwargs)

        self.has_rounded = False
        with mock.patch.object(torch, "allclose", allclose):
            return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """Take a case of each test function in turn, in an order that depends on the ids alone."""
        functions = defaultdict(list)
        for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
            functions[item.nodeid.partition("[")[0]].append(item)
        turns = sorted((turn, name) for name, cases in functions.items() for turn in range(len(cases)))
        total, items[:] = (
            len(items),
            [functions[name][turn] for turn, name in turns[: self.settings["sample"]]],
        )
        if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
            write(self.settings["out"], f"{len(items)} of {total} cases", "selected")

    def pytest_collectreport(self, report):
        if report.failed and os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
            self.record(report.nodeid, str(report.longrepr), str(report.longrepr)[-300:])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.failed:
            error = call.excinfo.exconly() if call.excinfo else str(report.longrepr)
            self.record(item.nodeid, f"{error} {call.excinfo and call.excinfo.value.__cause__}", error)
        elif report.passed and report.when == "call" and self.has_rounded:
            write(self.settings["out"], item.nodeid, "failed", ONLY_THE_DTYPE)
        elif report.skipped or report.when == "call":
            write(self.settings["out"], item.nodeid, report.outcome)
        return report

    def record(self, case, text, error):
        if found := LACKS.search(text):
            write(self.settings["out"], case, "lacks a name", ".".join(filter(None, found.groups())))
        else:
            write(self.settings["out"], case, "failed", error)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    cache = tempfile.TemporaryDirectory()
    early_config.add_cleanup(cache.cleanup)
    install(cache.name)


def pytest_configure(config):
    if hasattr(config, "workerinput") or not config.getoption("numprocesses"):
        config.pluginmanager.register(Plugin(json.loads(os.environ[SETTINGS])))


def summarise(out):
    """Print the counts. Returns whether all selected cases ran, and each failure belongs to a row."""
    from liger.integrations.stand_in import absent

    records = {record["case"]: record for record in map(json.loads, out.read_text("utf-8").splitlines())}
    selected = [records.pop(case)["case"] for case in list(records) if records[case]["outcome"] == "selected"]
    rows, unexplained = Counter(), []
    for case, record in records.items():
        if record["outcome"] == "lacks a name":
            rows["lacks a name", absent.kind_of(record["error"]).what] += 1
        elif record["outcome"] == "failed":
            rows["failed", row_of(case, record["error"]) or "NO ROW"] += 1
            unexplained += [] if row_of(case, record["error"]) else [record]
    for record in unexplained:
        print(f"NO ROW {record['case']}: {' '.join(record['error'].split())[:200]}")
    for (outcome, row), count in sorted(rows.items()):
        print(f"{count:6} {outcome:13} {row}")
    counts = Counter(record["outcome"] for record in records.values())
    totals = ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "lacks a name", "skipped"))
    print(f"selected {selected[0] if selected else 'nothing'}, ran {len(records)}: {totals}")
    return bool(selected) and len(records) >= int(selected[0].split()[0]) and not unexplained


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the unpacked source distribution")
    parser.add_argument("--sample", type=int, help="run a fixed sample of this many cases")
    parser.add_argument("--workers", type=int, default=8, help="processes that share the GPU")
    parser.add_argument("--seconds", type=float, help="stop after this long, and count what ran")
    parser.add_argument(
        "--out", type=Path, default=Path("out/liger-kernel.jsonl"), help="a line for each case"
    )
    parser.add_argument("--only-count", action="store_true", help="count the outcomes of the last run")
    options, for_pytest = parser.parse_known_args()
    source, out = options.source.absolute(), options.out.absolute()
    if not options.only_count:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text("")
        settings = {"source": str(source), "out": str(out), "sample": options.sample}
        path = os.pathsep.join(map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep)))
        environment = {
            "OMP_NUM_THREADS": "1",
            **os.environ,
            "PYTHONPATH": path,
            SETTINGS: json.dumps(settings),
        }
        command = [
            sys.executable, "-m", "pytest", *FOLDERS, "-p", __spec__.name, "-n", str(options.workers),
            # Its own settings would put its sources on the path.
            "-c", os.devnull, "--rootdir", source, "--confcutdir", source, "-p", "no:cacheprovider",
            "--continue-on-collection-errors", "-q", "--tb=no", "-rN", "--disable-warnings",
            *(f"--ignore=test/transformers/test_{name}.py" for name in LEFT_OUT), *for_pytest,
        ]  # fmt: skip
        run = subprocess.Popen(command, cwd=source, env=environment, start_new_session=True)
        try:
            run.wait(options.seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(run.pid, signal.SIGKILL)  # with its workers
            print()
    sys.exit(not summarise(out))


if __name__ == "__main__":
    main()
