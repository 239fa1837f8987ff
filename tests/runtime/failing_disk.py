"""A disk that is read-only or full. Permissions would not stop a run as root."""

import os


def fail_in_cache(monkeypatch, folder, function, code):
    original = getattr(os, function)

    def failing(path, *args, **kwargs):
        if str(path).startswith(str(folder)):
            raise OSError(code, os.strerror(code))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(os, function, failing)
