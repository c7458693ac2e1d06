apiVersion: apps/v1
kind: Deployment
metadata: {name: taichi-gateway}
spec:
  replicas: 3
  # No gateway is ready until a vLLM is.
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: taichi-gateway}
  template:
    metadata:
      labels: {app: taichi-gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      # The pause below, and timeouts.shutdown.
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      # They would set TAICHI_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: taichi-gateway}
      containers:
        - name: gateway
          image: taichi-gateway
          args: [serve, --config, /etc/taichi/gateway.yaml]
          env:
            - {name: HF_HOME, value: /tmp/huggingface}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: taichi-keys, key: redis-password}}
            - {name: REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@taichi-redis:6379/0"}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://taichi-jaeger:4318"}
            # For a gated model's tokenizer.
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: taichi-keys, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 8080}
          # No CPU limit: throttling would stall every stream.
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # It goes on serving until every node has stopped sending it new connections.
            preStop:
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/taichi}
            - {name: keys, mountPath: /etc/taichi-keys}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: taichi-gateway}}
        - {name: keys, secret: {secretName: taichi-keys}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: taichi-gateway}
spec:
  selector: {app: taichi-gateway}
  ports:
    - {name: http, port: 8080}
---
# With its last backend drained no gateway is ready, and that backend still has to be answered.
apiVersion: v1
kind: Service
metadata: {name: taichi-admin}
spec:
  publishNotReadyAddresses: true
  selector: {app: taichi-gateway}
  ports:
    - {name: http, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: taichi-gateway}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: taichi-gateway}
