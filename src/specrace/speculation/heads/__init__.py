"""Trained draft heads: small networks that guess from the target's hidden states. docs/drafters.md describes them.

loading.py finds and loads a head. Each kind has a module that reads its config, loads its parts and runs them.
"""
