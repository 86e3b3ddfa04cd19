"""Draft trees and the ways to grow them. This package sees only integers and probabilities."""
