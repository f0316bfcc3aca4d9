# Serves ../model_repository:  docker compose -f docker/compose.yaml up
# With GPUs, add:              -f docker/compose.gpu.yaml
services:
  triton:
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.08-py3}
    environment:
      AOTI_RUNTIME_CHECK_INPUTS: "1"
      TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: "0"
      TRITON_BUILDER_API_KEY: ${TRITON_BUILDER_API_KEY:-}
    command:
      - sh
      - -c
      - |
        # TF32 is off unless a model uses it. A plan loads only where this variable is not set.
        grep -qsE '"platform": "tensorrt_plan"|"tf32": "on"' /models/*/manifest.json || export NVIDIA_TF32_OVERRIDE=0
        # The manifests say how large requests get, and how much memory each model needs set aside.
        field() { sed -n "s/^  \"$$1\": \(.*\),$$/\1/p" /models/*/manifest.json; }
        # Releases from 25.06 on limit an HTTP request to 64 MiB. Earlier ones refuse the flag.
        limit=$$(field request_bytes | sort -n | tail -n 1)
        if [ "$${limit:-0}" -gt 67108864 ] && tritonserver --help 2>&1 | grep -q http-max-input-size; then
          set -- "--http-max-input-size=$$((limit < 2147483647 ? limit : 2147483647))"
        fi
        set -- "$$@" $$(field cuda_pool_bytes | tr , '\n' | tr -d '{}" ' | awk -F: 'NF { pool[$$1] += $$2 }
          END { for (gpu in pool) printf "--cuda-memory-pool-byte-size=%d:%.0f\n", gpu, pool[gpu] + 67108864 }')
        # Releases before 26.09 can crash while they load two AOTInductor packages at once.
        [ "$$(field platform | grep -c torch_aoti)" -gt 1 ] && set -- "$$@" --model-load-thread-count=1
        # Chained ONNX models on a CPU are faster with one pool of threads.
        [ "$$(field thread_pool | grep -v null | sort -u)" = '"shared"' ] &&
          set -- "$$@" --backend-config=onnxruntime,enable-global-threadpool=1
        needed=$$(field shared_memory_bytes | awk '{ sum += $$1 } END { printf "%.0f", sum / 2^30 + 1.5 }')
        [ "$$(df -Pk /dev/shm | awk 'END { print $$2 }')" -ge $$((needed * 1048576)) ] ||
          echo "warning: the largest requests need more shared memory; set SHM_SIZE=$${needed}gb" >&2
        set -- tritonserver --model-repository=/models --disable-auto-complete-config \
          --backend-config=tensorrt,version-compatible=true "$$@"
        field task | grep -qv null || exec "$$@"
        # Tasks need packages that NVIDIA's image lacks, and get the API. An image that has them needs no network.
        cd /opt/triton-builder-api
        { field requirements; python3 -Bc 'import json, api.settings as api; print(json.dumps(api.REQUIREMENTS))'; } |
          python3 -c 'import json, sys; [print(one) for line in sys.stdin for one in json.loads(line)]' > /tmp/packages.txt
        trap exit TERM
        PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --quiet --requirement /tmp/packages.txt &
        wait $$! && exec python3 api/with_triton.py "$$@"
    volumes:
      - ${MODEL_REPOSITORY:-../model_repository}:/models:ro
      - ../builder/triton_builder/serving/api:/opt/triton-builder-api/api:ro
    ports:
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
      - 127.0.0.1:${GRPC_PORT:-8001}:8001
      - 127.0.0.1:${METRICS_PORT:-8002}:8002
      - 127.0.0.1:${API_PORT:-9000}:9000
    stop_grace_period: 75s  # for the requests under way
    shm_size: ${SHM_SIZE:-16gb}  # a limit: only what is used takes memory
