"""The ops: argument checks, registration with PyTorch, autograd and autocast."""
