"""Projections with low-rank adapters."""
