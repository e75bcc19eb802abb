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
        include:
          - { python: "3.11", jax: "0.10" }
          - { python: "3.12", jax: "0.11" }
          - { python: "3.12", jax: "0.12" }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: smollm2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/sdjax
          key: programs-${{ matrix.jax }}-${{ hashFiles('sdjax/**') }}
          restore-keys: programs-${{ matrix.jax }}-
      - run: .ci/run
        env:
          JAX: ${{ matrix.jax }}
