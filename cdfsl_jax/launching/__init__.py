"""From a sweep to the commands that it still needs, and to the machines that run them."""
