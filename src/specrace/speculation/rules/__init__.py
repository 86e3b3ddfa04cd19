"""Verification rules: which guesses become output. Each keeps the target's distribution exactly."""
