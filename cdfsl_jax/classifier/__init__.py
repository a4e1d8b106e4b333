"""A classifier from a few examples of each class: fitting, storing and applying it."""
