"""Methods on frozen embeddings, for any backbone."""
