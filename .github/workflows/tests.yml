name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # All are put on the path, and the last becomes python3.
          python-version: |
            3.15
            3.14
            3.11
      - run: .ci/run

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # pip clones this clone, and a shallow one will not do
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: sudo apt-get update -q && sudo apt-get install -y -q libjpeg-dev
      - run: make wheel test-install
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl

  core:
    needs: install
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.13", "3.14", "3.15"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          name: wheel
          path: dist
      - run: make test-core WHEEL="$(echo dist/*.whl)"

  emulated-arm64:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 30
    steps:
      - run: |
          apt-get update -q
          apt-get install -y -q --no-install-recommends \
            ca-certificates g++-aarch64-linux-gnu git make python3-venv qemu-user
      - uses: actions/checkout@v5
      - run: make test-arm64
