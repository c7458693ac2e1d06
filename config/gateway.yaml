# yaml-language-server: $schema=schema.json
# An example. Only `version` and one backend are needed; docs/reference.md lists every key.
version: 1
policy: taichi

backends:
  - url: http://127.0.0.1:8001
    role: prefill
  - url: http://127.0.0.1:8002
    role: decode
    name: decoder
    chunk_size: 512 # its --max-num-batched-tokens; learned if left out
    max_sequences: 128 # its --max-num-seqs

# A request picks its class with X-SLO-Class. The default is chat.
classes:
  chat: {ttft: 1500ms, tpot: 80ms}
  voice: {ttft: 400ms, tpot: 60ms, stall: 300ms, shed: true}

# Each sets itself unless it is fixed here.
sliders:
  decode_share: auto
  transfer_cap_tokens: auto
