"""The back end that records one eager call of a step, and generates C++ from it.

`recording` turns operations into statements, which are loops over strided memory. `simplifying` drops the needless
ones, `tiling` finds those that can run on a few rows at a time, and `source` writes them out for `building`.
"""
