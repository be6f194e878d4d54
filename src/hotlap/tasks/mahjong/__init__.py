"""Riichi mahjong for four players, on riichienv."""
