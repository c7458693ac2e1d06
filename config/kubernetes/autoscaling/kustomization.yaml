# The base, with vLLM scaled by taichi_backends_needed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: taichi
resources: [../base, autoscaler.yaml]
patches:
  - target: {kind: Deployment, name: vllm}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'
