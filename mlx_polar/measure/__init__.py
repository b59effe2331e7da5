"""The commands that measure checkpoints and devices."""
