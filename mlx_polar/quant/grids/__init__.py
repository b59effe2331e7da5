"""Grids: the values that a weight may take, and how to round to them."""
