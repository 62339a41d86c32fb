apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: trainer-watcher
spec:
  # Each pod reads one shard. `replicas` must equal SHARD_COUNT.
  replicas: 2
  serviceName: trainer-watcher
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: trainer-watcher}
  template:
    metadata:
      labels: {app.kubernetes.io/name: trainer-watcher}
    spec:
      automountServiceAccountToken: false
      # Service link variables would start with TRAINER_WATCHER_, the prefix of the options.
      enableServiceLinks: false
      # No fsGroup: the kubelet would change the ownership of every file on the volume.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: watcher
          image: trainer-watcher
          args: [serve, /runs, --shard=$(POD_INDEX)/$(SHARD_COUNT), --max-age=90d]
          env:
            - {name: SHARD_COUNT, value: "2"}
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
          ports:
            - {name: http, containerPort: 10722}
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
            timeoutSeconds: 5
          # A hung mount fails this probe, and a restart rarely fixes it: allow 10 minutes.
          livenessProbe:
            httpGet: {path: /-/healthy, port: http}
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 20
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            # Parsing a state file at the 2 GiB limit needs more memory than the file's size.
            limits: {cpu: "1", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runs, mountPath: /runs, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: training-runs, readOnly: true}
        - name: tmp
          emptyDir: {}
