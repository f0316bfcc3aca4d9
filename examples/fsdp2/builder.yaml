# The EMA of an FSDP2 training run, straight from its folder on S3. See README.md.
version: 1
triton: "26.08"

sources:
  denoiser:
    factory: network.py:Denoiser
    checkpoint: s3://runs/denoiser  # follows latest_checkpoint.txt
    weights: ema

dims:
  batch: {min: 1, opt: 2, max: 4}
  frames: {min: 1, opt: 5, max: 9}

models:
  video_denoiser: &denoiser
    source: denoiser
    format: tensorrt
    constants: {batch.kind: video}  # the network takes one dict, with a string among its tensors
    inputs:
      video: {argument: batch.video, dtype: uint8, shape: [batch, 3, frames, 16, 16], range: [0, 255]}
      noise: {argument: batch.noise, dtype: float32, shape: [batch, 3, frames, 16, 16]}
      sigma: {argument: batch.sigma, dtype: float32, shape: [batch], range: [0, 1]}
      given_frames: {argument: batch.given_frames, dtype: int64, shape: [batch, frames]}
    outputs: [denoised]

  image_denoiser:
    <<: *denoiser
    format: torchscript
    constants: {batch.kind: image}
    dims: {frames: 1}
