# Builds models with the torch and TensorRT of the Triton release that will serve them.
# `triton-builder build --in-container` makes this image itself. By hand, from the root of the checkout:
#   docker build -f docker/builder.Dockerfile -t triton-builder .
ARG BASE=nvcr.io/nvidia/pytorch:26.08-py3
FROM ${BASE}

# NVIDIA's images pin packages through PIP_CONSTRAINT, protobuf among them. Ours replace those pins, except that torch
# and the NumPy that it was compiled against must stay as they are, also when a spec's requirements are added later.
COPY docker/builder-requirements.txt constraints.txt /opt/triton-builder/
RUN python3 -c 'import importlib.metadata as m; [print(f"{n}=={m.version(n)}") for n in ("torch", "numpy")]' \
    > /opt/triton-builder/base.txt
ENV PIP_CONSTRAINT=/opt/triton-builder/base.txt
RUN cd /opt/triton-builder && grep -v -e '^torch==' -e '^numpy==' constraints.txt | cat base.txt - > pins.txt \
    && PIP_CONSTRAINT=pins.txt PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir -r builder-requirements.txt

COPY builder/triton_builder /opt/triton-builder/triton_builder
RUN echo /opt/triton-builder > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/triton-builder.pth" \
    && printf '#!/bin/sh\nexec python3 -P -m triton_builder "$@"\n' > /usr/local/bin/triton-builder \
    && chmod 755 /usr/local/bin/triton-builder

CMD ["triton-builder", "--help"]
