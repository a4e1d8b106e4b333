"""Data sets, episodes, and the images that they use. Everything here runs on the host, in NumPy and Pillow."""
