"""Speculation: drafters make guesses, trees hold them, the planner sizes the trees and rules verify them."""
