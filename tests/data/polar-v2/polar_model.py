"""Lets mlx-lm run this Polar checkpoint. It needs the mlx-polar package."""

from mlx_polar.checkpoint.loader import model_file_classes

Model, ModelArgs = model_file_classes(__file__)
