"""What all other parts rest on. It knows nothing of images or models."""
