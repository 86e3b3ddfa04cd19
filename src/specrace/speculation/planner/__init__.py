"""Decides each round how much to draft and to verify, from live measurements. The planner sees numbers and trees."""
