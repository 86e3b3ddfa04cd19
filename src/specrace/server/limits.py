"""How much one request may ask for. Each limit is checked before any work that it bounds."""

BODY_BYTES = 4 * 2**20
NESTING = 64
CHOICES = 16  # n
REPLIES = 128  # prompts times n
STOPS = 64
STOP_CHARS = 256
TOP_LOGPROBS = 20
BIASES = 1024  # and stop token ids
MESSAGES = 4096
TOOLS = 128
SCHEMA_BYTES = 64 * 2**10  # of response_format, and of all tools together
CHARS_PER_POSITION = 32  # of text, for each token of the context; more could not fit, and takes seconds to tokenise
SILENCE_S = 60  # for sending a body, and for taking a part of the response
