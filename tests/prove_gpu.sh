#!/usr/bin/env bash
# What `make gpu` runs. A step that fails does not stop the later ones, so that one report shows every fault.
set -uo pipefail

report=${REPORT:-gpu-report.txt}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
builder=$BIN/triton-builder
make=("$MAKE" "EXTRAS=dev,huggingface,ray,s3,tensorrt")
verdicts=()

step() {
  local name=$1 start=$SECONDS verdict=passed
  shift
  printf '\n== %s: %s\n' "$name" "$*" | tee -a "$work/log"
  "$@" 2>&1 | tee -a "$work/log" || verdict=FAILED
  verdicts+=("$verdict $name ($((SECONDS - start)) s)")
  [ $verdict = passed ]
}

# Without these two, every later step would fail for the same reason.
if step "find the GPU" nvidia-smi && step "install" "${make[@]}" install; then
  step "list the packages" "$BIN/python" -m pip list
  step "look at the machine" "$builder" doctor
  step "run the GPU tests" "${make[@]}" test-gpu
  if step "build in the container and validate on Triton" \
    "$builder" build --in-container --target gpu --no-cache --repository "$work/models"; then
    step "show the manifests" cat "$work"/models/*/manifest.json
    step "measure on Triton" "$builder" bench "$work/models" --server docker --concurrency 1,4
    step "build and validate the image" "$builder" image "$work/models" --target gpu --tag triton-builder-gpu-proof:latest
  fi
  step "run the benchmarks" "${make[@]}" benchmarks "ARGS=--target gpu"
fi

printf '%s\n' "triton-builder $(git describe --always --dirty 2>/dev/null), $(date -u +%F)" "${verdicts[@]}" >"$work/summary"
cat "$work/summary" "$work/log" >"$report"
printf '\n%s\n\nWrote %s. It holds local paths and no environment variables; read it, then send it to us.\n' \
  "$(cat "$work/summary")" "$report"
! grep -q ^FAILED "$work/summary"
