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
