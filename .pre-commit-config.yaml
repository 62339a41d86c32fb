# The hooks call the Makefile, so that they use the same tool versions as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, javascript, css, toml]
