"""The embedding lookup, with a deterministic gradient."""
