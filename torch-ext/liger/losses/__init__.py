"""Post-training objectives: plain PyTorch over the log-probabilities that the head gives."""
