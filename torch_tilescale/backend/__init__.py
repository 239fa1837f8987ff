"""The torch.compile backend: what it matches, what it takes, and the report of both."""
