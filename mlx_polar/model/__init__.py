"""All that knows the modules of mlx-lm."""
