"""The head with cross entropy."""
