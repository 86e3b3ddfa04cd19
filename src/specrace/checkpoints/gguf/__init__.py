"""Models in llama.cpp's GGUF files, presented under the names and settings of the Hugging Face layout.

The `gguf` package takes a tenth of a second to import, so this file imports nothing: only GGUF models pay for it.
"""
