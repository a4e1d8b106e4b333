"""Methods that take gradients through the backbone."""
