"""Building a run from its settings, and the loop that trains it."""
