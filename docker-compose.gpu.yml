# Swaps the emulators for real vLLM on two GPUs. MODEL and HF_TOKEN come from the environment.
x-vllm: &vllm
  image: vllm/vllm-openai:v0.35.0
  command:
    - ${MODEL:-Qwen/Qwen2.5-7B-Instruct}
    - --port=8000
    - --max-num-batched-tokens=2048
    - --max-num-seqs=256
    - --enable-prompt-tokens-details
    - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_both"}'
  ipc: host
  ulimits: {memlock: -1}
  volumes: ["models:/root/.cache/huggingface"]

x-vllm-environment: &vllm-environment
  HF_TOKEN: ${HF_TOKEN:-}
  VLLM_NO_USAGE_STATS: "1"
  VLLM_NIXL_SIDE_CHANNEL_PORT: "5600"

x-off: &off
  profiles: [emulated]

services:
  gateway:
    environment:
      TAICHI_PREFILL: http://vllm-1:8000
      TAICHI_DECODE: http://vllm-2:8000
      TAICHI_TOKENIZER: auto
      HF_TOKEN: ${HF_TOKEN:-}

  vllm-1:
    <<: *vllm
    environment: {<<: *vllm-environment, VLLM_NIXL_SIDE_CHANNEL_HOST: vllm-1}
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}

  vllm-2:
    <<: *vllm
    environment: {<<: *vllm-environment, VLLM_NIXL_SIDE_CHANNEL_HOST: vllm-2}
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}

  backend-1: *off
  backend-2: *off
  backend-3: *off
  backend-4: *off

volumes:
  models:
