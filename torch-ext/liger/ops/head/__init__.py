"""The head: a loss over `x @ weight.T` that never holds more logits than a budget allows."""
