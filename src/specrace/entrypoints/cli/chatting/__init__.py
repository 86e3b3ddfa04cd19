"""The parts of `specrace chat`: the conversation, the keyboard, and the slash commands."""
