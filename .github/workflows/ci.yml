name: parity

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
  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --wheel
      - run: pipx run auditwheel show dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist

  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps: &steps
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --no-cache-dir -e ".[test]" -r .ci/yolov5-requirements.txt
      - run: pip install --no-deps yolov5==7.0.14 ultralytics-opencv-headless==8.4.190 ultralytics-thop==2.2.3
      - run: pip install --no-deps --target .ci/cache/old-ultralytics ultralytics==8.3.253
      - if: github.job == 'gpu'
        run: yolo-dali doctor # Fails without NVDEC, where the suite would emulate it.
      - run: python -m parity --no-skips -n 2
      - if: always()
        run: cat parity-report/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: parity-${{ github.job }}
          path: parity-report

  # Opt in with the box above, or for every push with the repository variable PARITY_GPU=true.
  gpu:
    if: inputs.gpu || (github.event_name == 'push' && vars.PARITY_GPU == 'true')
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps: *steps
