"""Which examples make up each batch, and how they are read."""
