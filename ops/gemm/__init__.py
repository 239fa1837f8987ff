"""`a @ b + bias`."""
