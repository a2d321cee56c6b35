"""Fuses a transformers model's head with its loss."""

from .model import is_candidate, swap

__all__ = ["is_candidate", "swap"]
