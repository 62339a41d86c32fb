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
    timeout-minutes: 90
    # `.ci/run` needs Debian and root. The tests mount tmpfs and FUSE, and start Slurm.
    container:
      image: python:3.15-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # The compatibility tests run earlier releases from git history.
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run
