"""The stages: those steps of a planned layer whose backward is written by hand. Start with `base.py`."""

# ruff: noqa: F401

from .activation import GatedActivation
from .arithmetic import Add, Scale
from .attend import Attend
from .base import PassInfo, RecomputableStage, Stage, Values
from .normalize import Normalize
from .project import Project
from .reshape import FeatureLayout, Rearrange, Split, SplitPart
from .rotate import Rotate
