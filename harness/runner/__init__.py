"""A run's life, from its options to its verdict."""
