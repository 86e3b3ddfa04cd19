"""Speculation inside transformers' own `generate`."""
