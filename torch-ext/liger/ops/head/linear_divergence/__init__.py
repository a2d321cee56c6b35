"""Distillation through the head."""
