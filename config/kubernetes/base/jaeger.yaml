# It keeps its last 100,000 traces, in memory. Nothing waits for it, so losing it loses only traces.
apiVersion: apps/v1
kind: Deployment
metadata: {name: taichi-jaeger}
spec:
  # Two at once would each get a part of every trace.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: taichi-jaeger}
  template:
    metadata:
      labels: {app: taichi-jaeger}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: jaeger
          image: jaegertracing/jaeger:2.11.0
          env:
            - {name: JAEGER_LISTEN_HOST, value: 0.0.0.0}
            # Go would otherwise let garbage grow past the limit below.
            - {name: GOMEMLIMIT, value: 3GiB}
          ports:
            - {name: otlp, containerPort: 4318}
            - {name: ui, containerPort: 16686}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 4Gi}
          livenessProbe:
            tcpSocket: {port: otlp}
          readinessProbe:
            tcpSocket: {port: otlp}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata: {name: taichi-jaeger}
spec:
  selector: {app: taichi-jaeger}
  ports:
    - {name: otlp, port: 4318}
