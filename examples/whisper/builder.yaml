# Speech to text in one request: a Python model around Whisper's two halves. See README.md.
version: 1
triton: "26.08"

sources:
  whisper: {huggingface: openai/whisper-tiny}

dims:
  batch: {min: 1, opt: 2, max: 4}
  tokens: {min: 1, opt: 16, max: 448}
  samples: {min: 8000, opt: 48000, max: 480000}  # at 16 kHz

models:
  whisper_encoder:
    source: whisper
    method: encode
    format: torchscript
    inputs:
      input_features: {dtype: float32, shape: [batch, 80, 3000], range: [-1, 1.5]}
    outputs: [last_hidden_state]

  whisper_decoder:
    source: whisper
    method: next_token
    format: torchscript
    inputs:
      decoder_input_ids: {dtype: int64, shape: [batch, tokens], range: [0, 51864]}
      encoder_hidden_states: {from: whisper_encoder.last_hidden_state}
    outputs: [logits]

  speech_to_text:
    format: python
    code: speech_to_text.py
    calls: [whisper_encoder, whisper_decoder]
    files:
      - hf://openai/whisper-tiny/generation_config.json
      - hf://openai/whisper-tiny/preprocessor_config.json
      - hf://openai/whisper-tiny/vocab.json
    inputs:
      audio: {dtype: float32, shape: [samples]}
      language: {dtype: string, shape: [1], values: [en]}
    examples: speech.py:examples
    outputs:
      text: {dtype: string}
