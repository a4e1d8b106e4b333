"""Methods that `pretrain` trains on the episodes of a source, each with a head of its own."""
