"""Calibration: texts, streams, statistics and the choice of bits."""
