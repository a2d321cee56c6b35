"""Scales each row of a gradient."""
