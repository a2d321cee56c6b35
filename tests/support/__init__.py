"""What the tests share: formulas, the table of ops, the tolerance, and small models."""
