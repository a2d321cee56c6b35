"""The gated activations."""
