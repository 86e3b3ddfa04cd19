"""How much clients may ask for. Each limit is checked before any work that it bounds."""

BODY_BYTES = 4 * 2**20
LARGE_BODY_BYTES = 64 * 2**10  # larger bodies are parsed and tokenised one at a time
ALL_BODIES_BYTES = 256 * 2**20  # of all open requests together
NESTING = 64
CONTAINERS = 100_000  # arrays and objects in a body, each of which takes far more memory than its two bytes of JSON
FIELDS = 256  # in one object of known fields
CHOICES = 16  # n
REPLIES = 128  # prompts times n
STOPS = 64
STOP_CHARS = 256  # and of a text in logit_bias
TOP_LOGPROBS = 20
BIASES = 1024  # and stop token ids
MESSAGES = 4096
TOOLS = 128
SCHEMA_BYTES = 64 * 2**10  # of response_format, of all tools together, and of chat_template_kwargs
CHARS_PER_POSITION = 32  # of text, for each token of the context; more could not fit, and takes seconds to tokenise
CONNECTIONS = 4096
HEADERS_S = 10  # for sending a request's headers
