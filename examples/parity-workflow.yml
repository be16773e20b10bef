# Copy this to .github/workflows/ in your own repository, and set the three things marked CHANGE.
name: yolo_dali parity

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

env:
  # CHANGE: where pip finds the wheel, as a path in your repository or a URL. yolo_dali is not on PyPI.
  YOLO_DALI_WHEEL: vendor/yolo_dali-*.whl

jobs:
  parity:
    # CHANGE: the labels of your runner with an NVIDIA GPU.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Install your own requirements here too: parity is with the OpenCV that you use.
      - run: |
          # shellcheck disable=SC2086 # The variable may be a pattern.
          pip install $YOLO_DALI_WHEEL
      # CHANGE: give your program's loader settings, and add a folder of your own footage.
      - run: yolo-dali check --generated --img-size 640 --vid-stride 2 --require-gpu --junit yolo-dali-check/junit.xml
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: yolo-dali-check
          path: yolo-dali-check
