# Replays your evals on every push. Copy this file to .github/workflows/evals.yml in your own project.
#
# It needs no secrets: replay answers from the cassettes in your repository.
#
# replay-harness is not on PyPI, so do not install it by name alone. Beside pytest and your agent's own
# dependencies, your requirements.txt must say where your copy is, with one of these lines:
#
#   replay-harness @ git+https://YOUR-GIT-HOST/replay-harness.git@COMMIT
#   ./vendor/replay-harness
name: evals

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  replay:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install -r requirements.txt
      - run: python -m pytest evals
