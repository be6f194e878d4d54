"""A run's settings, and the targets, recipes, files and user's code that they name."""
