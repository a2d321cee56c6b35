"""Cross entropy together with the total variation distance from a teacher."""
