"""Joins GEMMs to the pointwise work after them, and to other GEMMs on the same input."""
