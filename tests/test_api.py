"""Today's public names and their signatures, so that each change to them shows in `api.txt`.

`tests/released/` holds what earlier releases promised.
`pytest tests/test_api.py` prints the lines that differ.
"""

import inspect
from pathlib import Path

import liger
from liger.integrations.report import Entry


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif not inspect.isclass(value):
        yield name + signature(value)
    elif name.startswith("liger.layers."):
        yield f"{name}.forward{signature(value.forward)}"
    else:
        yield name + signature(value)
        for method in ("forward", "from_config", "from_pretrained"):
            if hasattr(value, method):
                yield f"{name}.{method}{signature(getattr(value, method))}"


def public():
    names = [f"layer name {name}" for name in liger.kernel_mapping()]
    return {*describe("liger", liger), *describe("an entry of a Report", Entry), *names}


def test_the_snapshot():
    assert public() == set((Path(__file__).parent / "api.txt").read_text(encoding="utf-8").splitlines())
