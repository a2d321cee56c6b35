"""Makes `import liger` work with a variant's folder on the path, which is how old loaders import it.

A build holds this file as `liger/__init__.py`. The package itself is one folder up.
"""

from pathlib import Path as _Path

_package = _Path(__file__).parent.parent / "__init__.py"
__path__ = [str(_package.parent)]
exec(compile(_package.read_bytes(), _package, "exec"))
