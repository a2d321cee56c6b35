"""FP8 beside bf16 and torchao's float8: its speed, the sizes at which it pays, and its quality."""
