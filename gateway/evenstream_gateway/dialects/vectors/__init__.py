"""Embeddings and reranking: requests that are read, and answered with numbers."""
