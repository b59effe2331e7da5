"""Quantization algorithms: arrays in, arrays out."""
