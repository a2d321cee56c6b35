"""What the losses over a vocabulary share: reading logits and labels."""
