"""Workers, and how they keep their weights together."""
