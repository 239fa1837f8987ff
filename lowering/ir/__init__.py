"""Tile IR: our own statements, holding TVM's scalar expressions."""
