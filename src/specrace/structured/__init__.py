"""Replies that have a form: thinking, JSON and tool calls. Only a request that needs a grammar loads llguidance."""
