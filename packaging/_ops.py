"""Stands in for the file that kernel-builder generates, in wheels and in `make build`.

The loader imports each build under a name of its own. Taking the ops' namespace from that name
lets two builds live in one process.
"""


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{str(__package__).replace('.', '_')}_ops::{op_name}"
