name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.11"}
          - {os: ubuntu-24.04-arm, python: "3.13"}
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 0}
      - uses: actions/setup-python@v6
        with: {python-version: "${{ matrix.python }}"}
      - run: .ci/run

  benchmarks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 0}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: pip install asv virtualenv
      - name: Guard against a slow-down
        if: github.event_name == 'pull_request'
        run: .ci/guard "${{ github.event.pull_request.base.sha }}" HEAD
      - name: Build the dashboard
        if: github.event_name == 'push'
        run: .ci/dashboard
      - uses: actions/upload-artifact@v6
        if: github.event_name == 'push'
        with: {name: dashboard, path: .asv/html, include-hidden-files: true}
