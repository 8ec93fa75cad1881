"""What one request, and one model's queue, may hold. `docs/api.md` states each of these."""

BODY_BYTES = 32 << 20
CHOICES_PER_PROMPT = 128
CHOICES = 1024
REPLY_ENTRIES = 1 << 22
"""Tokens, and the log-probabilities beside them. It bounds what is held for a client that does not read."""

QUEUE_PER_REPLICA = 2048
"""Choices that are running or waiting."""

MESSAGES = 8192
"""Each call in them counts as one more. Some templates take time in the square of this."""

STOPS, STOP_CHARACTERS = 32, 1024
BIASES = 1024
TOP_LOGPROBS = 20
TOOLS = 512
SCHEMA_BYTES, NESTING = 256 << 10, 64
GRAMMAR_CHARACTERS = 32 << 10
"""Of a regular expression or a grammar that a request brings."""

GRAMMAR_CPU_SECONDS, GRAMMAR_BYTES = 2, 256 << 20
COUNTED_TOKENS = 1 << 21
"""For the routes that only tokenise."""

COUNTED_OVERFLOW = 1 << 18
"""How far past the context a prompt is counted, for a client that shortens it by the number in the refusal."""

STOP_TOKENS = 1024
ANSWER_CHOICES = 4096
IGNORED_NAMES = 256
"""Different names of ignored fields in one body. Each is compared with every known name."""
