"""Environments that are functions of tensors, and so can be compiled together with the policy."""
