version: 1
host: 0.0.0.0
redis: {env: REDIS_URL}
# Where `kubectl port-forward` puts it.
trace_ui: http://localhost:16686
discovery:
  dns: [http://vllm:8000]
api_keys: [{file: /etc/taichi-keys/api-key}]
admin_key: {file: /etc/taichi-keys/admin-key}
backend_key: {file: /etc/taichi-keys/backend-key}
