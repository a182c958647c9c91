"""Plain and compressed gossip. On non-IID data these methods settle near the optimum but do not reach it."""
