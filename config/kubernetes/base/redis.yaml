# One is enough, with no disk: the gateways serve without it, and fill it again when it is back.
apiVersion: apps/v1
kind: Deployment
metadata: {name: taichi-redis}
spec:
  # Two at once would split the gateways into groups that cannot hear each other.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: taichi-redis}
  template:
    metadata:
      labels: {app: taichi-redis}
    spec:
      terminationGracePeriodSeconds: 5
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4.2-alpine
          # An empty password would be none, so the shell refuses it.
          command:
            - sh
            - -c
            - >-
              exec redis-server --save "" --maxmemory 256mb --maxmemory-policy volatile-lru
              --requirepass "${REDISCLI_AUTH:?redis-password is empty}"
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: taichi-keys, key: redis-password}}
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: 250m, memory: 128Mi}
            limits: {memory: 512Mi}
          livenessProbe:
            exec: {command: [redis-cli, ping]}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata: {name: taichi-redis}
spec:
  selector: {app: taichi-redis}
  ports:
    - {name: redis, port: 6379}
