"""Operator families: their tile programs, tile sizes and custom ops."""
