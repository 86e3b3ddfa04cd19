"""How much clients may ask for. Each limit is checked before any work that it bounds."""

BODY_BYTES = 4 * 2**20
BODY_WITH_MEDIA_BYTES = 32 * 2**20  # Agents resend their pictures as base64, which only a chat may have this much of.
LARGE_BODY_BYTES = 64 * 2**10  # Larger bodies are parsed and tokenised one at a time.
ALL_BODIES_BYTES = 256 * 2**20  # The bodies of all open requests together.
NESTING = 64
CONTAINERS = 100_000  # Each array or object in a body takes far more memory than its two bytes of JSON.
INCLUDES = 256  # The entries of `include`, a field of the Responses API.
CHOICES = 128  # The largest n, and the largest number of prompts times n.
STOPS = 64
STOP_CHARS = 256  # The limit also holds for a text in logit_bias.
SALT_CHARS = 1024
TOP_LOGPROBS = 20
BIASES = 1024  # The limit also holds for stop_token_ids.
MESSAGES = 4096
TOOLS = 1024
TOOLS_BYTES = 2**20  # Agents describe their tools at length.
# The size of each of response_format, tool_choice, chat_template_kwargs and the parameters that a grammar enforces.
SCHEMA_BYTES = 64 * 2**10
CHARS_PER_POSITION = 32  # More text for each token of the context could not fit, and takes seconds to tokenise.
DETOKENIZED = 2**18  # The tokens of one request to /detokenize.
STORED_BYTES = 64 * 2**20  # The stored responses of each API key.
CONNECTIONS = 4096
HEADERS_S = 10  # A client has this long to send a request's headers.
