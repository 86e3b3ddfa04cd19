"""Structured output: reasoning, JSON and tool calls. Only a request that needs a grammar loads llguidance."""
