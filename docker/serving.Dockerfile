# Serves /models, on NVIDIA's Triton image or on the one from slim.Dockerfile.
# `triton-builder image` builds this, with one more layer for each model, and the command that they need.
ARG BASE=nvcr.io/nvidia/tritonserver:26.08-py3
FROM ${BASE}

# A number, so that Kubernetes can verify runAsNonRoot. USER and HOME are for libraries that look the user up.
USER 1000:1000
ENV USER=triton HOME=/tmp
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=300s CMD ["python3", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/v2/health/ready'); exit(c.getresponse().status != 200)"]
