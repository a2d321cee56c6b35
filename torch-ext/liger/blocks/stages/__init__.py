"""The stages: those steps of a planned layer whose backward is written by hand. Start with `base.py`."""

# ruff: noqa: F401

from ...ops.attention import op as attention
from .. import projection
from .activation import Gate
from .arithmetic import Add, Scale
from .attend import Attend
from .base import PassInfo, RecomputableStage, Stage, Values
from .normalize import Normalize
from .project import Project
from .reshape import Columns, Features, Rearrange, Split
from .rotate import Rotate
