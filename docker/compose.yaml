# Serves ../model_repository:  docker compose -f docker/compose.yaml up
# With GPUs, add:              -f docker/compose.gpu.yaml
services:
  triton:
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.08-py3}
    environment:
      AOTI_RUNTIME_CHECK_INPUTS: "1"
      TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: "0"
    command:
      - sh
      - -c
      - |
        # TF32 is off unless a model uses it. A plan loads only where this variable is not set.
        grep -qsE '"platform": "tensorrt_plan"|"tf32": "on"' /models/*/manifest.json || export NVIDIA_TF32_OVERRIDE=0
        # Releases from 25.06 on limit an HTTP request to 64 MiB. Earlier ones refuse the flag.
        tritonserver --help 2>&1 | grep -q http-max-input-size && set -- --http-max-input-size=2147483647
        exec tritonserver --model-repository=/models --disable-auto-complete-config \
          --backend-config=tensorrt,version-compatible=true "$$@"
    volumes:
      - ${MODEL_REPOSITORY:-../model_repository}:/models:ro
    ports:
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
      - 127.0.0.1:${GRPC_PORT:-8001}:8001
      - 127.0.0.1:${METRICS_PORT:-8002}:8002
    shm_size: 1gb
