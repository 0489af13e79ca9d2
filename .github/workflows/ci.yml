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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # A red run here says that an upstream has moved, or has mended a fault. CONTRIBUTING.md has the steps.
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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv && uv pip install --system -e ".[test]"
      - run: pip install --upgrade ${{ matrix.upgrade }}
      - run: python -m shim status
      - run: pytest -q
        if: ${{ !cancelled() }}
        env:
          SHIM_TEST_SLOW: "1"
