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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The k2 lane needs 3.9. The last one is the default.
          python-version: |
            3.9
            3.11
      - uses: mamba-org/setup-micromamba@v2  # .ci/run fetches Kaldi with it
      - name: Make room for two CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install sclite
        run: sudo apt-get update && sudo apt-get install --yes sctk
      - run: .ci/run
