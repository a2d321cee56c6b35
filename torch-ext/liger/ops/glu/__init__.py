"""Gated linear units, y = act(gate) * up: SwiGLU, GeGLU and their relatives."""
