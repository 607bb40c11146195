name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"

permissions:
  contents: read

jobs:
  run:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    strategy:
      fail-fast: false
      matrix:
        name: [check, long, ship, faults, fuzz]
        # The long jobs are for tags and for the weekly run.
        is_long_run: ["${{ github.event_name == 'schedule' || github.ref_type == 'tag' }}"]
        exclude:
          - {is_long_run: false, name: long}
          - {is_long_run: false, name: faults}
          - {is_long_run: false, name: fuzz}
    # The tests take their servers and kernels from Debian 12.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --cgroupns=host --volume /dev:/dev
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - uses: actions/cache@v4
        with:
          path: ~/.cache/borehole
          key: tools-${{ matrix.name }}-${{ hashFiles('tests/src/tools.rs') }}
      - run: rustup component add clippy rustfmt && git config --global --add safe.directory '*'
      - if: matrix.name == 'check'
        run: .ci/run
      - if: matrix.name == 'long'
        run: cargo xtask test --long
      - if: matrix.name == 'ship'
        run: cargo xtask dist && cargo xtask vm
      - if: matrix.name == 'ship'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
      - if: matrix.name == 'faults'
        run: cargo xtask bench faults
      - if: matrix.name == 'fuzz'
        run: cargo xtask fuzz
