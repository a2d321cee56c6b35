"""Divergences between given distributions."""
