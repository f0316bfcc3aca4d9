# yaml-language-server: $schema=docs/builder.schema.json
# The default job: Whisper, split into the two halves that a speech-to-text client calls.
version: 1
triton: "26.08"

sources:
  whisper: {huggingface: openai/whisper-tiny}

dims:
  batch: {min: 1, opt: 2, max: 4}
  tokens: {min: 1, opt: 16, max: 448}

models:
  whisper_encoder: &encoder
    source: whisper
    method: encode
    format: torchscript
    inputs:
      input_features: {dtype: float32, shape: [batch, 80, 3000], range: [-1, 1.5]}  # 30 s of log-mel frames
    outputs: [last_hidden_state]

  whisper_decoder:
    source: whisper
    method: next_token
    format: torchscript
    inputs:
      decoder_input_ids: {dtype: int64, shape: [batch, tokens], range: [0, 51864]}
      encoder_hidden_states: {from: whisper_encoder.last_hidden_state}
    outputs: [logits]

  whisper_encoder_fp16:
    <<: *encoder
    format: tensorrt
    precision: fp16
    keep_fp32: [model.model.encoder.conv*, model.model.encoder.layers.0, model.model.encoder.layers.1]  # else 3% off
