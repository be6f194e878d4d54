"""Scoring an agent, and watching it play."""
