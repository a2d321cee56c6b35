"""Cross entropy and the total variation distance (TVD) from a teacher, in one pass over given logits."""
