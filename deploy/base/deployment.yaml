apiVersion: apps/v1
kind: Deployment
metadata:
  name: lrn
  labels: { app.kubernetes.io/name: lrn }
spec:
  # No replicas: the autoscaler owns the count, and each apply would reset it.
  selector:
    matchLabels: { app.kubernetes.io/name: lrn }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: lrn }
    spec:
      # The Service called lrn would set LRN_PORT to tcp://..., which the server refuses.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than LRN_DRAIN_SECONDS and LRN_SHUTDOWN_TIMEOUT_SECONDS together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: lrn }
      containers:
        - name: lrn
          image: lrn-service:cpu
          ports:
            - { name: http, containerPort: 8000 }
          env:
            # Nodes keep routing to a pod for a moment after it is told to stop.
            - { name: LRN_DRAIN_SECONDS, value: "10" }
            - { name: LRN_SHUTDOWN_TIMEOUT_SECONDS, value: "25" }
            - { name: LRN_LOG_FORMAT, value: json }
            # A pod waits for this Secret, and never serves without a key.
            - name: LRN_API_KEY
              valueFrom:
                secretKeyRef: { name: lrn, key: api-key }
          resources:
            # Half of the memory limit becomes the budget for requests, so all of it is requested.
            requests: { cpu: "1", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          # The images name their back end, so the server compiles its kernels before it listens.
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /var/cache/lrn }
      volumes:
        - name: cache
          # Compiled kernels, and up to LRN_SPOOL_BYTES of bodies that wait for memory.
          emptyDir: { sizeLimit: 5Gi }
