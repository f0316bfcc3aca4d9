#!/usr/bin/env bash
# What `make gpu` runs. A step that fails does not stop the later ones, so that one report shows every fault.
set -uo pipefail

report=${REPORT:-gpu-report.txt}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
builder=$BIN/triton-builder
verdicts=()

step() {
  local name=$1 start=$SECONDS verdict=passed
  shift
  printf '\n== %s: %s\n' "$name" "$*" | tee -a "$work/log"
  "$@" 2>&1 | tee -a "$work/log" || verdict=FAILED
  verdicts+=("$verdict $name ($((SECONDS - start)) s)")
  [ $verdict = passed ]
}

without_a_gpu() {
  step "install" "$MAKE" install-dev || return
  step "list the packages" "$BIN/python" -m pip list
  step "look at the machine" "$builder" doctor builder.yaml
  step "collect the GPU tests" "$MAKE" test-gpu "ARGS=--collect-only --quiet"
}

with_a_gpu() {
  # The benchmarks build plans here and serve them in the container, so both must have the same TensorRT.
  local version
  version=$("$BIN/python" -c 'from triton_builder.core import releases as r; print(r.find_release(r.DEFAULT_RELEASE).tensorrt)')
  step "install the server's TensorRT" "$BIN/python" -m pip install --quiet "tensorrt==$version"
  step "run the GPU tests" "$MAKE" test-gpu
}

with_an_engine() {
  if step "build in the container and validate on Triton" \
    "$builder" build --in-container --target gpu --no-cache --repository "$work/models"; then
    step "show the manifests" cat "$work"/models/*/manifest.json
    step "measure on Triton" "$builder" bench "$work/models" --server docker --concurrency 1,4
    step "build and validate the image" "$builder" image "$work/models" --target gpu --tag triton-builder-gpu-proof:latest
  fi
  step "run the benchmarks" "$MAKE" benchmarks "ARGS=--target gpu"
}

if ! without_a_gpu; then
  verdicts+=("STOPPED: the later steps need the packages and the tests.")
elif ! nvidia-smi >>"$work/log" 2>&1; then
  verdicts+=("STOPPED: the next step, running the GPU tests, needs an NVIDIA GPU, and nvidia-smi finds none.")
else
  with_a_gpu
  if "$BIN/python" -c 'from triton_builder.system.containers.engine import connect; connect()' >/dev/null 2>&1; then
    with_an_engine
  else
    verdicts+=("STOPPED: the next step, serving on the GPU, needs Docker or Podman, and neither answers.")
  fi
fi

printf '%s\n' "triton-builder $(git describe --always --dirty 2>/dev/null), $(date -u +%F)" "${verdicts[@]}" >"$work/summary"
cat "$work/summary" "$work/log" >"$report"
printf '\n%s\n\nWrote %s. It holds local paths and no environment variables; read it, then send it to us.\n' \
  "$(cat "$work/summary")" "$report"
! grep -q -e ^FAILED -e ^STOPPED "$work/summary"
