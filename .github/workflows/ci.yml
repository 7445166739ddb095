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
  run:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      # Debian 12 has Python 3.11, and the job runs as root there.
      image: rust:1.95-bookworm
      # The tests make loop devices and network namespaces, and use io_uring and IPv6 on loopback.
      options: --privileged --init --volume /dev:/dev --sysctl net.ipv6.conf.all.disable_ipv6=0
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Prepare the machine
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          rustup component add clippy rustfmt
          apt-get update -qq
          apt-get install -qq -y --no-install-recommends e2fsprogs python3
      - run: .ci/run
