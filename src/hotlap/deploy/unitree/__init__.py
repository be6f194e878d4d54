"""Bundles for the C++ controller of Unitree's unitree_rl_lab."""
