"""Fixed limits on one request. Each lies well above what real clients send."""

MAX_MESSAGE_BYTES = 64 * 2**20
"""One gRPC message. The gateway's body limit is a setting below this."""

MAX_JSON_DEPTH = 128
MAX_MESSAGES = 10_000
MAX_PARTS = 100_000
"""Parts and tool calls, in all messages together."""

MAX_TEMPLATE_KWARGS_BYTES = 2**22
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
"""All the text of one prompt or Tokenize call. A prompt may have 8 for each token of the context, if that is more."""

MAX_TEMPLATE_KWARGS_CHARS = 2**20
"""`chat_template_kwargs`, as JSON."""

MAX_IMAGES = 512
MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 2**25
"""An 8K screenshot fits."""

MAX_JPEG_PIXELS = 2**26
"""A photo of 64 megapixels fits."""

MAX_IMAGE_TILES = 48
"""The parts that a model cuts one image into. Each is encoded by itself."""
