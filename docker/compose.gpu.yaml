# Gives the service of compose.yaml the host's GPUs, and the limits that NVIDIA recommends with them.
services:
  triton:
    ulimits:
      memlock: -1
      stack: 67108864
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
