"""Cross entropy on logits."""
