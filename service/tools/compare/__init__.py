"""Judges an output against a reference that is computed in float64.

Start with `comparison`, which uses the formulas in `reference`. `rivals` decides whether a match
proves anything, and `plot` draws the errors.
"""
