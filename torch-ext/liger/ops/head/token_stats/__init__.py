"""Each token's log-probability, entropy and the like, through the head."""
