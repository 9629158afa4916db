"""OpenAI's files and batches, run on capacity that nobody else wants."""
