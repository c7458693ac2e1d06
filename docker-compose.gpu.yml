# Swaps the emulators for real vLLM on two GPUs. MODEL and HF_TOKEN come from the environment.
x-vllm: &vllm
  image: &image vllm/vllm-openai:v0.36.0
  command:
    - ${MODEL:-Qwen/Qwen2.5-7B-Instruct}
    - --port=8000
    - --max-num-batched-tokens=2048
    - --max-num-seqs=256
    - --enable-prompt-tokens-details
    # vLLM's Rust front end does not start with this flag.
    - --otlp-traces-endpoint=http://jaeger:4318/v1/traces
    - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
  # NIXL copies from GPU to GPU only between processes that share their IPC and PID namespaces and
  # have both GPUs. Otherwise it falls back to TCP, and says nothing.
  ipc: host
  pid: service:vllm-pids
  deploy:
    resources:
      reservations: {devices: [{driver: nvidia, device_ids: ["0", "1"], capabilities: [gpu]}]}
  ulimits: {memlock: -1}
  volumes: ["models:/root/.cache/huggingface"]
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    interval: 10s
    # Time to download and load the weights.
    start_period: &loading 30m

x-vllm-environment: &vllm-environment
  HF_TOKEN: ${HF_TOKEN:-}
  OTEL_EXPORTER_OTLP_TRACES_PROTOCOL: http/protobuf
  OTEL_SERVICE_NAME: vllm
  VLLM_ENGINE_READY_TIMEOUT_S: "1800"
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
    # It is not ready until a backend is.
    healthcheck: {start_period: *loading}

  # It only holds the PID namespace, so that either vLLM can restart without the other.
  vllm-pids:
    image: *image
    entrypoint: [sleep, infinity]
    init: true

  vllm-1:
    <<: *vllm
    environment: {<<: *vllm-environment, CUDA_VISIBLE_DEVICES: "0", VLLM_NIXL_SIDE_CHANNEL_HOST: vllm-1}

  vllm-2:
    <<: *vllm
    environment: {<<: *vllm-environment, CUDA_VISIBLE_DEVICES: "1", VLLM_NIXL_SIDE_CHANNEL_HOST: vllm-2}

  backend-1: *off
  backend-2: *off
  backend-3: *off
  backend-4: *off

volumes:
  models:
