name: CI

on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu
  OMP_NUM_THREADS: "1"

jobs:
  ci:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # Pip ignores UV_TORCH_BACKEND. It prefers this index's `+cpu` builds to PyPI's.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  models:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        environment: [architectures-2.16.0, published-2.16.0, sharktank-2.16.0, transformers-2.16.0]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install "tox>=4.30" tox-uv
      - run: tox -e ${{ matrix.environment }}

  # A red run here says that an upstream has moved, or has fixed a fault. CONTRIBUTING.md has the steps.
  upstream:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: newest torch
            upgrade: torch
          - name: nightly torch
            upgrade: --pre torch --index-url https://download.pytorch.org/whl/nightly/cpu
          - name: newest IREE
            upgrade: iree-base-compiler iree-base-runtime
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install uv && uv pip install --system -e ".[test]"
      - run: pip install --upgrade ${{ matrix.upgrade }}
      - run: python -m shim status
      - run: pytest -q
        if: ${{ !cancelled() }}
        env:
          SHIM_TEST_SLOW: "1"
