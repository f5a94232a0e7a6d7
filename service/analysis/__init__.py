"""Finds which variant of LRN turned an input into an output. `lrn identify` is its public face."""
