"""Neighbourhood attention: each token attends to a window around itself."""
