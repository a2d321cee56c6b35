"""Softmax and sparsemax, which map each row to a distribution."""
