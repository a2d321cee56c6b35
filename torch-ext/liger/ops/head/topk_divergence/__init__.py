"""Distillation through the head from a teacher's stored top-k log-probabilities."""
