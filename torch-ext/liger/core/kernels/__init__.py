"""What every Triton kernel needs. Imported at an op's first call, never at load."""
