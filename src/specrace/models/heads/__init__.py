"""The published kinds of draft head: small networks that guess from the target's hidden states."""
