# The tools come from .venv, so their versions are those in constraints.txt.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the layers' imports
        entry: scripts/lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
