"""KL divergence, total variation distance and Jensen-Shannon divergence between given distributions."""
