# Three kinds of NeMo speech model, as `triton-builder init FILE.nemo` declares each. See README.md.
version: 1
triton: "26.08"

sources:
  ctc: {nemo: models/ctc.nemo}
  rnnt: {nemo: models/rnnt.nemo}
  streaming: {nemo: models/streaming.nemo, args: {cache_support: true}}

dims:
  batch: {min: 1, opt: 2, max: 8}
  frames: {min: 16, opt: 256, max: 2000}
  steps: {min: 1, opt: 1, max: 16}
  labels: {min: 1, opt: 1, max: 16}

models:
  ctc:
    source: ctc
    format: tensorrt
    inputs: &features
      audio_signal: {dtype: float32, shape: [batch, 80, frames]}
      length: {dtype: int64, shape: [batch], range: [1, frames]}
    outputs: [logprobs]

  rnnt_encoder:
    source: rnnt
    module: encoder
    format: onnx
    inputs: *features
    outputs: [outputs, encoded_lengths]

  rnnt_decoder_joint:
    source: rnnt
    module: decoder_joint
    format: torchscript
    # NeMo has the states as [layers, batch, width]. Served batch first, they can be batched.
    batch_axis: {input_states_1: 1, input_states_2: 1, output_states_1: 1, output_states_2: 1}
    inputs:
      encoder_outputs: {dtype: float32, shape: [batch, 32, steps]}
      targets: {dtype: int32, shape: [batch, labels], range: [0, 27]}
      target_length: {dtype: int32, shape: [batch], range: [1, labels]}
      input_states_1: {dtype: float32, shape: [2, batch, 16]}
      input_states_2: {dtype: float32, shape: [2, batch, 16]}
    outputs: [outputs, prednet_lengths, output_states_1, output_states_2]

  streaming:
    source: streaming
    format: onnx
    inputs:
      audio_signal: {dtype: float32, shape: [batch, 80, 21]}
      length: {dtype: int64, shape: [batch], range: [1, 21]}
      cache_last_channel: {dtype: float32, shape: [batch, 2, 8, 32]}
      cache_last_time: {dtype: float32, shape: [batch, 2, 32, 4]}
      cache_last_channel_len: {dtype: int64, shape: [batch], range: [0, 8]}
    outputs: [logprobs, encoded_lengths, cache_last_channel_next, cache_last_time_next, cache_last_channel_next_len]
    state:  # Triton keeps the caches, and a client sends only its chunks
      cache_last_channel: cache_last_channel_next
      cache_last_time: cache_last_time_next
      cache_last_channel_len: cache_last_channel_next_len
