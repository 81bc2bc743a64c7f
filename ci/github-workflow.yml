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
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]  # Add more as your sweeps grow.
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0  # The baseline's cassettes come from git.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install -r requirements.txt
      - name: Replay, and compare a pull request with its base
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          SHARD: ${{ matrix.shard }}
          SHARDS: ${{ strategy.job-total }}
        run: >-
          python -m pytest evals ${BASE:+--harness-baseline="$BASE"}
          --harness-shard="$SHARD/$SHARDS" --harness-json="results/$SHARD.json"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: results/
          overwrite: true

  # Require this job: only it sees each sweep whole, and it fails if any shard has.
  report:
    needs: replay
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install -r requirements.txt
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          path: results
          merge-multiple: true
      - run: harness report results/*.json --summary "$GITHUB_STEP_SUMMARY" --json evals.json --junit evals.xml
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: evals
          path: |
            evals.json
            evals.xml
          overwrite: true
