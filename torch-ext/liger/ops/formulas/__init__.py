"""The smaller ops over rows."""
