"""The parts of a model that are built from several ops."""
