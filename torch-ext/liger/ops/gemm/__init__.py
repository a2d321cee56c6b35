"""The hand-written GEMMs."""
