"""RMSNorm with a scale and a shift for each sample or token, as in diffusion transformers."""
