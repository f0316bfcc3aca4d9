# ZipVoice's flow-matching decoder as an fp16 plan, and the solver loop around it. See README.md.
version: 1
triton: "26.08"

sources:
  zipvoice:
    factory: adapter.py:ZipVoice
    args: {folder: models/zipvoice}
    checkpoint: models/zipvoice
    load_into: model
  distill:
    factory: adapter.py:ZipVoice
    args: {folder: models/zipvoice_distill, distilled: true}
    checkpoint: models/zipvoice_distill
    load_into: model

dims:  # upstream's profile
  batch: {min: 1, opt: 2, max: 4}
  frames: {min: 100, opt: 200, max: 3000}

models:
  zipvoice_decoder: &decoder
    source: zipvoice
    module: model.fm_decoder
    prepare: adapter.py:for_export
    format: tensorrt
    precision: fp16
    inputs: &decoder_inputs
      x: {dtype: float32, shape: [batch, frames, 300]}
      t: {dtype: float32, shape: [batch], range: [0, 1]}
      padding_mask: &mask {dtype: bool, shape: [batch, frames], mask: padding}
    outputs: [v]

  distill_decoder:
    <<: *decoder
    source: distill
    inputs:
      <<: *decoder_inputs
      guidance_scale: {dtype: float32, shape: [batch], range: [0, 3]}

  zipvoice_solver: &solver
    format: python
    code: solver.py
    calls: [zipvoice_decoder]
    config: {parameters: {decoder: zipvoice_decoder, distilled: false}}
    source: zipvoice  # upstream's own solver gives the answers that solver.py must match
    dims: {batch: {opt: 1, max: 2}}  # guidance doubles it
    inputs:
      noise: &features {dtype: float32, shape: [batch, frames, 100]}
      text_condition: *features
      speech_condition: *features
      padding_mask: *mask
      steps: {dtype: int32, shape: [], range: [2, 4]}  # of the examples; clients may ask for more
      guidance_scale: {dtype: float32, shape: [], range: [0, 3]}
      t_shift: {dtype: float32, shape: [], range: [0.5, 1]}
    outputs:
      features: {dtype: float32}

  distill_solver:
    <<: *solver
    calls: [distill_decoder]
    config: {parameters: {decoder: distill_decoder, distilled: true}}
    source: distill
    dims: {}
