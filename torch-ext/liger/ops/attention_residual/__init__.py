"""Attention residuals: attention over the earlier layers' outputs, in place of their plain sum."""
