"""The APIs that clients speak: OpenAI's chat and completions, OpenAI's Responses, and Anthropic's Messages.

The last two translate a request into a `ChatBody`, and the engine's chunks into their own shapes. Limits, keys, seeds
and cancellation lie outside this package, so they are the same for all.
"""
