# yaml-language-server: $schema=schema.json
# Two teams and two models. A key's hash comes from: printf %s "$KEY" | sha256sum
version: 1
backends: [gpu1:8000, gpu2:8000, gpu3:8000, gpu4:8000]
request_log: requests.jsonl

models:
  Qwen/Qwen2.5-32B-Instruct:
    aliases: [large]
    classes:
      chat: {ttft: 2s, tpot: 120ms}
  Qwen/Qwen2.5-7B-Instruct:
    aliases: [small]

tenants:
  product:
    keys: ["sha256:1111111111111111111111111111111111111111111111111111111111111111"]
    weight: 3
    tightest: {ttft: 500ms, tpot: 50ms}
  research:
    keys:
      - {name: alice, key: "sha256:2222222222222222222222222222222222222222222222222222222222222222"}
      - {name: evals, key: "sha256:3333333333333333333333333333333333333333333333333333333333333333"}
    models: [small]
    classes: [batch]
    requests_per_minute: 600
    tokens_per_minute: 2000000
    streams: 64
    per_key: {streams: 48}
    cached_token_weight: 0.1
