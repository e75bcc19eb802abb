name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: | # `make test-newest` needs 3.12 and 3.13.
            3.11
            3.12
            3.13
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: smollm2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/sdjax
          key: programs-${{ matrix.python }}-${{ hashFiles('sdjax/**', 'constraints.txt') }}
          restore-keys: programs-${{ matrix.python }}-
      - run: sudo apt-get update -q && sudo apt-get install -qy g++-aarch64-linux-gnu qemu-user
      - run: .ci/run
        env:
          PYTHON: python${{ matrix.python }}

  wheels:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: pipx run --spec 'cibuildwheel>=3,<4' cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl
