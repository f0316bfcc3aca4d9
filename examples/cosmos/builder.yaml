# A Cosmos video tokenizer from a training checkpoint with EMA. See README.md.
version: 1
triton: "26.08"

sources:
  tokenizer:
    factory: adapter.py:cosmos
    args: {name: CV4x8x8-360p}
    checkpoint: checkpoints/iter_001000000.pt
    load_into: network
    allow_missing: ["*patcher*"]  # constants, which the trainer leaves out

dims:
  batch: {min: 1, opt: 1, max: 2}
  frames: {min: 1, opt: 9, max: 17, step: 4}  # an image is a clip of one frame
  height: {min: 64, opt: 128, max: 256, step: 16}
  width: {min: 64, opt: 128, max: 256, step: 16}

models:
  # For clients: uint8 pixels in and out.
  encoder: &model
    source: tokenizer
    method: encode
    format: torchscript
    config: {parameters: {ENABLE_TENSOR_FUSER: false}}  # so that repeated calls agree on a GPU
    inputs:
      video: {dtype: uint8, shape: [batch, 3, frames, height, width], range: [0, 255]}
    outputs: [latent]
  decoder:
    <<: *model
    method: decode
    inputs:
      latent: {from: encoder.latent}
    outputs: [reconstruction]

  # For Cosmos's own inference code: the three files that its trainer writes, on floats from -1 to 1.
  enc: &jit
    source: tokenizer
    module: network.encoder_jit()
    format: torchscript
    export_as: "{checkpoint}_enc.jit"
    inputs:
      video: {dtype: float32, shape: [batch, 3, frames, height, width], range: [-1, 1]}
    outputs: {latent: 0, posterior: 1}  # that code drops the last item
  dec:
    <<: *jit
    module: network.decoder_jit()
    export_as: "{checkpoint}_dec.jit"
    inputs:
      latent: {from: enc.latent}
    outputs: [reconstruction]
  autoencoder:
    <<: *jit
    module: network
    export_as: "{checkpoint}_{weights}.jit"
    outputs: {reconstruction: 0}

ensembles:
  roundtrip: [encoder, decoder]
