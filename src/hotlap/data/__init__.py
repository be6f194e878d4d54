"""Batches of experience, and the randomness that draws and shuffles them."""
