"""Our ops beside eager PyTorch, torch.compile, liger-kernel and the hardware's limit, in one run."""
