"""Replaces the `_ops.py` that kernel-builder generates, in wheels and in `make build`.

The loader imports each build under a unique module name. Deriving the custom ops' namespace from that name
lets two builds live in one process.
"""


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{str(__package__).replace('.', '_')}_ops::{op_name}"
