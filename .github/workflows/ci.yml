# Lints and tests every change. A tag such as v1.2.0 also builds the repository and publishes its image.
#
# The image is for CPUs unless the repository variable GPU_RUNNER holds the label of a runner with an NVIDIA GPU,
# Docker and the NVIDIA Container Toolkit. Plans fit one type of GPU, so choose the type that will serve them.
name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: sudo apt-get update && sudo apt-get install -y espeak-ng
      # The full-disk test mounts a small file system in a user namespace.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make lint test test-slow test-ray

  examples:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make test-hub test-examples

  publish:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ${{ vars.GPU_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    env:
      # Named, so that a GPU runner which has lost its driver fails instead of publishing for the CPU.
      TARGET: ${{ vars.GPU_RUNNER && 'gpu' || 'cpu' }}
      # The host needs no CUDA: a GPU's models are built in the builder image.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build and validate on the CPU
        if: env.TARGET == 'cpu'
        run: make build-repo ARGS='--target cpu'
      - name: Build in the builder image, and validate in the Triton container
        if: env.TARGET == 'gpu'
        run: make build-in-container ARGS='--target gpu'
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ secrets.GITHUB_TOKEN }}
      - name: Build, validate and push the image
        run: |
          export TAG="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME//[+\/]/-}"
          make publish ARGS="--target $TARGET \
            --label org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY \
            --label org.opencontainers.image.revision=$GITHUB_SHA"
