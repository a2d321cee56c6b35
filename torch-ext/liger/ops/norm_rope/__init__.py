"""The norms of queries and keys, fused with their rotation."""
