# yaml-language-server: $schema=docs/builder.schema.json
# The default job: Whisper as the task `transcribe`, and as tensor models for clients with a loop of their own.
version: 1
triton: "26.08"

sources:
  whisper: {huggingface: openai/whisper-tiny}

dims:
  batch: {min: 1, opt: 2, max: 4}
  tokens: {min: 1, opt: 16, max: 448}
  new_tokens: {min: 1, opt: 1, max: 4}
  past: {min: 0, opt: 64, max: 447}
  recent: {min: 0, opt: 8, max: 16}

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
    keep_fp32: auto  # finds the layers that fp16 hurts

  whisper_step:  # the decoder with a key-value cache
    source: whisper
    method: step
    format: onnx
    inputs:
      input_ids: {dtype: int64, shape: [batch, new_tokens], range: [0, 51864]}
      past: {dtype: float32, shape: [batch, 48, past, 64]}
      recent: {dtype: float32, shape: [batch, 48, recent, 64]}
      padding: {dtype: int64, shape: [batch, 1], range: [0, past]}
      encoder_hidden_states: {from: whisper_encoder.last_hidden_state}
    outputs: [logits, present]

tasks:
  transcribe: {model: whisper_step}
