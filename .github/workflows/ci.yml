name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Two venvs with PyPI's CUDA build of torch need the room.
      - run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: .ci/run
