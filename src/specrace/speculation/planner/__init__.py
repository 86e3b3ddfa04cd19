"""Decides each round how much to draft and to verify, from live measurements. It sees only numbers and trees."""
