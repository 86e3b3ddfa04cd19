"""`specrace audit` checks that an engine is lossless."""
