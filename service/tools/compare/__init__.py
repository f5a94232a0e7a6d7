"""Judges an output against float64 arithmetic.

Start with `comparison`, which uses the formulas in `reference`. `rivals` decides whether a match
proves anything, and `plot` draws the errors.
"""
