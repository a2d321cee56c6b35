"""FP8 against bf16 and torchao's float8: its speed, the sizes at which it is faster, and its accuracy."""
