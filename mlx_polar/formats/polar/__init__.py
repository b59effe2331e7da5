"""The Polar format: codebook indices of rotated blocks. docs/polar-format.md specifies it."""
