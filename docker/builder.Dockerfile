# Builds models with the torch and TensorRT of the Triton release that will serve them.
# `triton-builder build --in-container` makes this image itself. By hand, from the root of the checkout:
#   docker build -f docker/builder.Dockerfile -t triton-builder .
ARG BASE=nvcr.io/nvidia/pytorch:26.08-py3
FROM ${BASE}

# NVIDIA's images pin packages through PIP_CONSTRAINT, protobuf among them. Only torch must stay as it is.
COPY docker/builder-requirements.txt /opt/triton-builder/requirements.txt
RUN python3 -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))' > /opt/triton-builder/torch.txt \
    && PIP_CONSTRAINT=/opt/triton-builder/torch.txt PIP_BREAK_SYSTEM_PACKAGES=1 \
    python3 -m pip install --no-cache-dir -r /opt/triton-builder/requirements.txt

COPY builder/triton_builder /opt/triton-builder/triton_builder
RUN echo /opt/triton-builder > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/triton-builder.pth" \
    && printf '#!/bin/sh\nexec python3 -P -m triton_builder "$@"\n' > /usr/local/bin/triton-builder \
    && chmod 755 /usr/local/bin/triton-builder

CMD ["triton-builder", "--help"]
