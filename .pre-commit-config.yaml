# The tools come from the `lint` extra in .venv, so they are the versions that .ci/run uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi, jupyter]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(h|cc|cu)$
      - id: stub
        name: stub for editors
        entry: .venv/bin/python .ci/stub.py
        language: system
        files: ^jaxops/.*\.py$
        pass_filenames: false
