# Three gateway replicas, Redis, Jaeger, and vLLM with NIXL. Make the keys first: see docs/scaling.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: taichi
resources: [gateway.yaml, redis.yaml, jaeger.yaml, vllm.yaml, network.yaml]
images:
  # Build the Dockerfile, push it, and put its name here.
  - {name: taichi-gateway, newName: taichi-gateway, newTag: 0.3.0}
configMapGenerator:
  # With no hash in its name, a change is reloaded by the running pods.
  - {name: taichi-gateway, files: [gateway.yaml=settings.yaml], options: {disableNameSuffixHash: true}}
  - {name: vllm-drain, files: [drain.py]}
