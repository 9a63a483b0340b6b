name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Lint, sweep and test
        run: .ci/run
        env:
          CI_LEDGER: ${{ runner.temp }}/ledger.sqlite
          # The CPU build of torch; PyPI's is several gigabytes.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - name: Put the sweep's table in the summary
        if: ${{ !cancelled() }}
        run: .venv/bin/binexp table --all --format md --ledger "$RUNNER_TEMP/ledger.sqlite" >> "$GITHUB_STEP_SUMMARY"
