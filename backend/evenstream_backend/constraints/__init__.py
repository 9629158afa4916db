"""The rules that an output must follow: schemas, grammars and tool calls."""
