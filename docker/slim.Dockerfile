# A Triton for CPUs: the embedded server and its back ends, laid out like NVIDIA's image.
# `triton-builder image --runtime slim` makes this image itself. By hand, from the root of the checkout:
#   docker build -f docker/slim.Dockerfile -t triton-slim .
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}

# MAJOR.MINOR of each runtime, or `none` to leave it out.
ARG TORCH=2.13
ARG ONNXRUNTIME=1.32
# The default index's torch brings gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Importing torch shows that it runs on this base, and leaves bytecode that the server's user could not write.
RUN export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 \
    && python3 -m pip install numpy \
    && { [ "$ONNXRUNTIME" = none ] || python3 -m pip install "onnxruntime==$ONNXRUNTIME.*"; } \
    && { [ "$TORCH" = none ] || python3 -m pip install --index-url "$TORCH_INDEX" "torch==$TORCH.*"; } \
    && { [ "$TORCH" = none ] || python3 -c 'import torch'; }

COPY builder/triton_builder /opt/triton-builder/triton_builder
RUN echo /opt/triton-builder > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/triton-builder.pth" \
    && PIP_NO_CACHE_DIR=1 python3 -m triton_builder.serving.launchers.embedded_install /opt/triton-builder \
    && PIP_NO_CACHE_DIR=1 python3 -m triton_builder.serving.launchers.embedded_numpy /opt/triton-builder \
    && ln -s /opt/triton-builder/server/*/pytriton/tritonserver /opt/tritonserver \
    && ln -s /opt/triton-builder/server/*/nvidia_pytriton.libs /opt/tritonserver/lib

ENV PATH=/opt/tritonserver/bin:$PATH LD_LIBRARY_PATH=/opt/tritonserver/lib PYTORCH_VERSION=$TORCH TRITON_BUILDER_EMBEDDED=1
CMD ["tritonserver", "--help"]
