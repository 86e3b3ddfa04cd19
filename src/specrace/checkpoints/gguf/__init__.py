"""Reads llama.cpp's GGUF files, and presents their models under the names and settings of the Hugging Face layout.

The `gguf` package takes a tenth of a second to import, so only gguf_checkpoint.py imports it, and only when a
GGUF model is opened.
"""
