"""Gymnasium's goal environments, whose rewards can be computed anew for another goal."""
