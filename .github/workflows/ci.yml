name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.sessions }} on Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          # Python 3.11 gets jax 0.10.2, the oldest that is supported, and 3.13 gets the newest.
          - { python: "3.11", sessions: lint types tests }
          - { python: "3.13", sessions: lint types tests }
          - { python: "3.11", sessions: tests -- -m slow }
          - { python: "3.13", sessions: tests -- -m slow }
          - { python: "3.11", sessions: docs buckets peers pretrained }
          - { python: "3.11", sessions: lowest }
          - { python: "3.11", sessions: plan }
          - { python: "3.11", sessions: install }
          - { python: "3.11", sessions: buckets -- -m endurance }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The session `install` clones this checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4 # Compiling is most of the tests' time.
        with:
          path: .cache/jax
          key: jax-${{ matrix.python }}-${{ matrix.sessions }}-${{ github.sha }}
          restore-keys: jax-${{ matrix.python }}-${{ matrix.sessions }}-
      - run: pip install nox uv
      - run: nox --sessions ${{ matrix.sessions }}
        env:
          EQTRAIN_REQUIRE_TPU: "1"
