name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The API is compared with an earlier commit's.
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: bash .ci/run
