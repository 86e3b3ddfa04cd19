"""A slow twin of the native back end, which implements docs/arithmetic.md in NumPy and nothing else.

It takes a model's spec and stored tensors from specrace's Python, and computes nothing with the compiled extension.
Each docstring begins with the section of the page that it follows. Arrays have a row for each position of one text.
"""
