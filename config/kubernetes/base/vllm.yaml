apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 4
  # Longer than the startup probe allows.
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # Longer than drain.py waits.
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      # The Service named vllm would set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args:
            - Qwen/Qwen2.5-7B-Instruct
            - --port=8000
            # vLLM's defaults depend on the GPU, and a larger step stalls the streams beside it.
            - --max-num-batched-tokens=2048
            - --max-num-seqs=256
            - --enable-prompt-tokens-details
            # vLLM's Rust front end does not start with this flag.
            - --otlp-traces-endpoint=http://taichi-jaeger:4318/v1/traces
            - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, value: $(POD_IP)}
            - {name: VLLM_NIXL_SIDE_CHANNEL_PORT, value: "5600"}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: taichi-keys, key: backend-key}}}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: VLLM_ENGINE_READY_TIMEOUT_S, value: "1800"}
            - {name: OTEL_EXPORTER_OTLP_TRACES_PROTOCOL, value: http/protobuf}
            - {name: OTEL_SERVICE_NAME, value: vllm}
            - {name: HF_HOME, value: /models}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: taichi-keys, key: hf-token, optional: true}}
            # Its user is in no passwd file.
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
            # For drain.py
            - {name: VLLM_HTTP_PORT, value: "8000"}
            - {name: GATEWAY_URL, value: "http://taichi-admin:8080"}
            - {name: TAICHI_ADMIN_KEY, valueFrom: {secretKeyRef: {name: taichi-keys, key: admin-key}}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: nixl, containerPort: 5600}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          # Half an hour to download and load the weights.
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [python3, /etc/drain/drain.py]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: drain, mountPath: /etc/drain}
            - {name: home, mountPath: /home/vllm}
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: drain, configMap: {name: vllm-drain}}
        - {name: home, emptyDir: {}}
        - {name: models, persistentVolumeClaim: {claimName: vllm-models}}
        - {name: shm, emptyDir: {medium: Memory}}
---
# The weights, downloaded once for all pods. Add a storageClassName if the default class cannot be
# mounted on several nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: vllm-models}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
# Headless, so that its name gives the gateways each ready pod's own address.
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: vllm}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: vllm}
