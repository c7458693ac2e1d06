# What docker-compose.yml mounts.
version: 1
host: 0.0.0.0
redis: redis://redis:6379/0
tokenizer: none
trace_ui: http://localhost:16686
batches: {store: /var/lib/taichi}
backends:
  - {url: "http://backend-1:8000", role: prefill}
  - {url: "http://backend-2:8000", role: prefill}
  - {url: "http://backend-3:8000", role: decode}
  - {url: "http://backend-4:8000", role: decode}
