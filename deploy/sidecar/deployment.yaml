# The server as a sidecar. It shares /dev/shm and a Unix socket with one caller, and has no port.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: caller
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: caller }
  template:
    metadata:
      labels: { app.kubernetes.io/name: caller }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        # Both containers are one user, because only its owner can open a region's file.
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # With this restart policy it starts before the caller, and stops after it.
        - name: lrn
          restartPolicy: Always
          image: lrn-service:cpu
          env:
            - { name: LRN_SHARED_MEMORY, value: "true" }
            - { name: LRN_UDS, value: /dev/shm/lrn.sock }
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          startupProbe: &probe
            exec: { command: [python, -I, /opt/healthcheck.py] }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            <<: *probe
            failureThreshold: 3
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: shared, mountPath: /dev/shm }
            - { name: cache, mountPath: /var/cache/lrn }
      containers:
        - name: caller
          image: lrn-service:cpu
          command: [python, /app/caller.py]
          env:
            - { name: LRN_UDS, value: /dev/shm/lrn.sock }
          resources:
            # The shared arrays count against the container that makes them.
            limits: { memory: 2Gi }
          securityContext: *restricted
          volumeMounts:
            - { name: shared, mountPath: /dev/shm }
            - { name: program, mountPath: /app }
      volumes:
        - name: shared
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
        - name: cache
          emptyDir: { sizeLimit: 5Gi }
        - name: program
          configMap: { name: caller }
