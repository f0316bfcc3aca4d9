# A Triton image or the builder image, with the `requirements` of a spec. triton-builder makes it when needed.
ARG BASE
FROM ${BASE}

COPY requirements.txt /opt/triton-builder-requirements.txt
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --requirement /opt/triton-builder-requirements.txt
