# Only the gateways reach Redis, and only they and the other engines reach vLLM.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: taichi-redis}
spec:
  podSelector:
    matchLabels: {app: taichi-redis}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: taichi-gateway}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: vllm}
spec:
  podSelector:
    matchLabels: {app: vllm}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: taichi-gateway}}
        - podSelector: {matchLabels: {app: vllm}}
---
# Jaeger's page asks for no key, and shows who sent each request. `kubectl port-forward` reaches it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: taichi-jaeger}
spec:
  podSelector:
    matchLabels: {app: taichi-jaeger}
  ingress:
    # Any pod may send spans, since a trace begins in a client.
    - ports: [{port: 4318}]
