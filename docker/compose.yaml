# Serves ../model_repository:  docker compose -f docker/compose.yaml up
# With GPUs, add:              -f docker/compose.gpu.yaml
services:
  triton:
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.08-py3}
    command: [tritonserver, --model-repository=/models, --disable-auto-complete-config]
    volumes:
      - ${MODEL_REPOSITORY:-../model_repository}:/models:ro
    ports:
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
      - 127.0.0.1:${GRPC_PORT:-8001}:8001
      - 127.0.0.1:${METRICS_PORT:-8002}:8002
    shm_size: 1gb
