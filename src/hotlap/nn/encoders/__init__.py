"""Encoders, which turn one or more observation groups into a vector of features."""
