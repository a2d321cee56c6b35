"""The parts from which `core/recorder.py` generates the replay of a bound launch: straight-line Python.

| File | Job |
|---|---|
| `aten.py` | classifies each PyTorch op: an allocation, a view, a call, or one that cannot be replayed |
| `expressions.py` | knows which variable holds each tensor, and writes arguments as source |
| `script.py` | holds the statements, removes dead ones, frees each tensor after its last use, and compiles |
| `scratch.py` | packs small temporaries into one allocation |
| `guards.py` | writes the checks with which a replay starts |
"""
