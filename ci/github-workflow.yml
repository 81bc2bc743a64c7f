# Replays your evals on every push, and reviews the recordings of each pull request.
# `harness init` writes this file as .github/workflows/evals.yml.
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

defaults:
  run:
    shell: bash

# A newer push replaces a pull request's run, so that an old review never overwrites a new one.
concurrency:
  group: evals-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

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
          BASE: ${{ github.base_ref }}
          SHARD: ${{ matrix.shard }}
          SHARDS: ${{ strategy.job-total }}
        run: |
          if [ -n "$BASE" ]; then
            BASE=$(git merge-base "origin/$BASE" HEAD)
          fi
          python -m pytest evals ${BASE:+--harness-baseline="$BASE"} --harness-shard="$SHARD/$SHARDS" \
            --harness-json="results/$SHARD.json" --harness-report=viewer.html
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: results/
          overwrite: true
      - name: Upload the viewer's page
        uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: viewer-${{ matrix.shard }}
          path: viewer.html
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

  review:
    if: ${{ github.event_name == 'pull_request' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install -r requirements.txt
      - name: Review the recordings
        env:
          BASE: ${{ github.base_ref }}
        run: harness diff --baseline "origin/$BASE" --markdown | tee -a "$GITHUB_STEP_SUMMARY" > review.md
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: review
          path: review.md
          overwrite: true

  # Only this job may write, and it runs none of the pull request's code. GitHub gives a fork and Dependabot
  # no right to comment, so their review is in the run's summary alone.
  comment:
    needs: review
    if: >-
      !cancelled() && github.event_name == 'pull_request' && github.actor != 'dependabot[bot]'
      && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        continue-on-error: true  # The next step then says that there is no review.
        with:
          name: review
      - name: Post the review, or update its comment
        env:
          GH_TOKEN: ${{ github.token }}
          ISSUES: repos/${{ github.repository }}/issues
          NUMBER: ${{ github.event.pull_request.number }}
          RUN_URL: ${{ github.server_url }}/${{ github.repository }}/actions/runs/${{ github.run_id }}
          MARKER: <!-- replay-harness review -->
        run: |
          if [ ! -s review.md ]; then
            echo "The recordings could not be reviewed. The log of the review job says why." > review.md
          fi
          {
            printf '%s\n\n' "$MARKER"
            cat review.md
            printf "\n[The results, and the viewer's pages](%s)\n" "$RUN_URL"
          } > comment.md
          id=$(gh api --paginate "$ISSUES/$NUMBER/comments" --jq '
            .[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARKER))) | .id
          ' | tail -n 1)
          if [ -n "$id" ]; then
            gh api --silent --method PATCH "$ISSUES/comments/$id" --field body=@comment.md
          else
            gh api --silent --method POST "$ISSUES/$NUMBER/comments" --field body=@comment.md
          fi
