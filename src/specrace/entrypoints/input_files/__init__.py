"""Readers of the files in which users keep prompts."""
