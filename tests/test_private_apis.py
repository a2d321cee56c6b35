"""Only modules and packages named `*_private` use other libraries' private names. PyTorch's still exist."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from liger.core import torch_private

PACKAGE = Path(torch_private.__file__).parents[2]
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}
#: What `use_experts_implementation` documents as the methods that a model's experts provide.
EXPERTS_INTERFACE = {"_apply_gate", "_apply_post_expert_norm"}
NAMED_TUPLE_API = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports_of(tree):
    """For each absolute import: the name that it binds, the path that it imports, and that name's path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.split(".")[0]
                yield alias.asname or top, alias.name, alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            for alias in node.names:
                path = f"{node.module}.{alias.name}"
                yield alias.asname or alias.name, path, path


def attribute_read(node):
    """The owner and the name in `owner.name`, `getattr(owner, "name")` or `vars(owner)["name"]`."""
    match node:
        case ast.Attribute(value=owner, attr=name):
            return owner, name
        case ast.Call(
            func=ast.Name(id="getattr" | "hasattr" | "setattr" | "delattr"),
            args=[owner, ast.Constant(value=str(name)), *_],
        ):
            return owner, name
        case ast.Subscript(
            value=ast.Call(func=ast.Name(id="vars"), args=[owner]), slice=ast.Constant(value=str(name))
        ):
            return owner, name
    return None, ""


def private_names(tree):
    """Dotted paths for the names that are reached from an import, and bare names for other attributes."""
    imports = list(imports_of(tree))
    bound = {name: path for name, _, path in imports}

    def path_of(node):
        if isinstance(node, ast.Name):
            return bound.get(node.id)
        owner, name = attribute_read(node)
        return name and (start := path_of(owner)) and f"{start}.{name}"

    found = {path for _, path, _ in imports}
    found.update(path_of(node) or name for node in ast.walk(tree) if (name := attribute_read(node)[1]))
    return {path for path in found if any(map(is_private, path.split(".")))}


def our_attributes():
    """The methods and attributes that the package's own classes define."""
    for tree in SOURCES.values():
        for node in ast.walk(tree):
            match node:
                case ast.ClassDef(body=body):
                    for member in body:
                        match member:
                            case (
                                ast.FunctionDef(name=name)
                                | ast.AnnAssign(target=ast.Name(id=name))
                                | ast.Assign(targets=[ast.Name(id=name)])
                            ):
                                yield name
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    yield name


ALLOWED = NAMED_TUPLE_API.union(EXPERTS_INTERFACE, our_attributes())


def test_no_other_module_uses_a_private_name():
    found = {
        file: names
        for file, tree in SOURCES.items()
        if not re.search(r"_private(\.py$|/)", file)
        if (names := private_names(tree) - ALLOWED)
    }
    assert not found, "move these into the `*_private` module of their library"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch; torch._C.Graph", {"torch._C", "torch._C.Graph"}),
        ("import torch.utils._pytree", {"torch.utils._pytree"}),
        ("from torch.utils import _pytree as trees", {"torch.utils._pytree"}),
        ("import torch.distributed as dist; dist._hidden()", {"torch.distributed._hidden"}),
        ("x._version, f(x)._base", {"_version", "_base"}),
        ("getattr(x, '_base', None), vars(m)['_modules']", {"_base", "_modules"}),
        ("from ._ops import name; import torch; torch.__version__; _helper(x.grad)", set()),
    ],
)
def test_the_scan_finds_each_spelling(source, expected):
    assert private_names(ast.parse(source)) == expected


#: Attributes that only some instances have -> the module that sets them.
SET_BY = {
    "_fsdp_wrapped_module": "torch.distributed.fsdp.fully_sharded_data_parallel",
    "_is_fsdp_managed_module": "torch.distributed.fsdp._fully_shard._fully_shard",
    "_is_replica": "torch.nn.modules.module",
    "_local_tensor": "torch.distributed.tensor._api",
}


TORCH_NAMES = {
    name
    for file, tree in SOURCES.items()
    if file.startswith("core/torch_private/")
    for name in private_names(tree) - NAMED_TUPLE_API
}


@pytest.mark.parametrize("name", sorted(TORCH_NAMES))
def test_a_private_name_of_torch_still_exists(name):
    from torch._dynamo.comptime import ComptimeContext, ComptimeVar

    if name.startswith("torch._C._cuda") and not torch.backends.cuda.is_built():
        stub = Path(torch.__file__).parent / "_C" / "__init__.pyi"  # it declares what every build has
        assert f"def {name.rpartition('.')[2]}(" in stub.read_text(encoding="utf-8")
    elif "." in name:
        pkgutil.resolve_name(name)  # raises if it is gone
    elif name in SET_BY:
        assert f".{name} = " in inspect.getsource(importlib.import_module(SET_BY[name]))
    else:
        owners = (
            nn.Module(), torch.Tensor, torch.ops.aten.add.Tensor, torch._C._autograd,
            ComptimeContext, ComptimeVar,
        )  # fmt: skip
        assert any(hasattr(owner, name) for owner in owners), "it is gone, or its owner is not listed here"


@pytest.mark.parametrize(
    ("mode", "count"),
    [
        (lambda: FlopCounterMode(display=False), torch_private.count_dispatch_modes),
        (TorchFunctionMode, torch_private.count_function_modes),
    ],
    ids=["dispatch", "function"],
)
def test_modes_are_counted(mode, count):
    with mode():
        inside = count()
    assert (inside, count()) == (1, 0)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracer")
def test_tracing_is_seen():
    is_tracing = torch_private.is_jit_tracing
    traced = torch.jit.trace(lambda x: x + int(is_tracing()), torch.zeros(()), check_trace=False)
    assert (traced(torch.zeros(())).item(), is_tracing()) == (1, False)


def test_a_checkpoint_and_its_recomputation_are_seen():
    seen = []

    def layer(x):
        seen.append((torch_private.has_saved_tensors_hooks(), torch_private.in_backward()))
        return x.sin()

    checkpoint(layer, layer(torch.ones((), requires_grad=True)), use_reentrant=False).backward()
    assert seen == [(False, False), (True, False), (True, True)]


def test_a_process_group_is_found_by_its_name(mesh):
    group = mesh.get_group()
    assert torch_private.process_group_named(group.group_name) is group


@pytest.mark.gpu
def test_the_current_device_is_that_of_the_public_api():
    assert torch_private.current_device_index() == torch.cuda.current_device()
