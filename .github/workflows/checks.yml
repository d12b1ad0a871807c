# The stages of .ci/run, side by side.
name: Checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  stages:
    strategy:
      fail-fast: false
      matrix:
        stages:
          - readme_and_cross_compile tools oldest
          - install tools lint site
          - install tools wheel newest
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          # The last is the default, and runs the oldest JAX.
          python-version: |
            3.13
            3.11
      - run: sudo apt-get update -qq && sudo apt-get install -qqy ccache
      - run: .ci/run ${{ matrix.stages }}
