"""Fixed limits on one request. Each lies well above what real clients send."""

MAX_MESSAGE_BYTES = 64 * 2**20
"""One gRPC message. The gateway's body limit is a setting below this."""

MAX_JSON_DEPTH = 128
MAX_MESSAGES = 10_000
MAX_PARTS = 100_000
"""Parts and tool calls, in all messages together."""

MAX_TEMPLATE_KWARGS_BYTES = 2**20
MAX_TOOLS = 512
MAX_STOPS = 64
MAX_STOP_CHARS = 1_000
MAX_CHOICES = 128
MAX_INPUTS = 2_048
"""Texts to embed, or documents to rerank."""

MAX_TOP_LOGPROBS = 20
MAX_SCHEMA_BYTES = 2**20
"""One schema or grammar, and also all the tools' schemas together."""

MAX_LABEL_CHARS = 1_024
"""`user` and `cache_salt`."""

MAX_TOKEN_IDS = 2**20
"""One list of token ids."""

MAX_TOKENIZE_CHARS = 2**22
"""The text of one Tokenize call."""
