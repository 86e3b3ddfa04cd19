"""Small helpers that know nothing about language models."""
