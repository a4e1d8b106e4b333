"""Few-shot methods, each written for one episode, and the sink interventions that they can apply."""
