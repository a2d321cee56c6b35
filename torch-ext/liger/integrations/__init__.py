"""Puts the ops into transformers models. transformers and kernels are imported on use only."""
