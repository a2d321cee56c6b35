"""Each way of installing the package with pip gives one that trains."""

import subprocess
import sys

import pytest


def pip(*arguments):
    options = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)


def installed(what, site):
    pip("install", what, "--no-compile", "--target", site)
    return {path.relative_to(site): path.read_bytes() for path in site.glob("liger/**/*.py")}


def test_pip_installs_one_package_from_a_checkout_a_wheel_and_git(checkout, user, trains, tmp_path):
    pytest.importorskip("hatchling")
    pip("wheel", checkout.path, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("liger-*.whl")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "test")):
        subprocess.run(["git", *identity, *command], cwd=checkout.path, check=True)

    package = installed(wheel, tmp_path / "site")
    assert installed(checkout.path, tmp_path / "from-checkout") == package
    assert installed(f"git+{checkout.path.as_uri()}", tmp_path / "from-git") == package
    user(f"import liger\nassert '/site/' in liger.__file__\n{trains}", PYTHONPATH=str(tmp_path / "site"))
