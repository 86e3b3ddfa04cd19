"""Trained drafters as draft sources. models/heads/ reads their checkpoints, and docs/drafters.md describes them."""
