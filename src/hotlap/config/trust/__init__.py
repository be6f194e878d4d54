"""Deciding whether the code and addresses that a saved run names may be used."""
