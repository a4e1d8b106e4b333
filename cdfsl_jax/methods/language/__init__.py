"""Methods on frozen embeddings of the images and of the class names."""
