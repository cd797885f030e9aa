name: Weekly

on:
  schedule:
    - cron: "0 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow-tests:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: pip install -e ".[test]"
      - name: Monte Carlo runs, the manual's figures and the costly cases of other tests
        run: pytest -m slow
      - name: The estimators' tests on compiled kernels, whatever the size of their data
        run: FASTHUBER_BACKEND=numba pytest -m "" tests/estimators tests/inference

      - name: The coverage of 95% intervals
        run: python examples/interval_coverage.py

  oldest-versions:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: .ci/oldest
