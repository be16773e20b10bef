name: CI

on:
  push:
  pull_request:
  workflow_dispatch:
    inputs:
      gpu:
        description: Also run on a self-hosted GPU runner
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # Debian's Chromium is not a snap. The tests of Ray and Triton make namespaces, which needs the privilege.
    container:
      image: buildpack-deps:bookworm
      options: --privileged --init --volume /usr/local/lib/android:/unused
    steps:
      - name: Make room for two builds of torch
        run: rm -rf /unused/*
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-and-site
          path: |
            dist
            build/site
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: parity-report
          path: parity-report

  # Opt in with the box above, or for every push with the repository variable PARITY_GPU=true.
  gpu:
    if: inputs.gpu || (github.event_name == 'push' && vars.PARITY_GPU == 'true')
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/install
      - run: yolo-dali doctor # Fails without NVDEC, where the tests would emulate it.
      - run: python -m pytest -n 8 --no-skips --report parity-report
      - if: always()
        run: cat parity-report/report.md >> "$GITHUB_STEP_SUMMARY"
