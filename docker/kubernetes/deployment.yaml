apiVersion: apps/v1
kind: Deployment
metadata:
  name: packcall
spec:
  # The autoscaler sets the number of replicas.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  # Gives clients time to find a new pod in DNS before an old one leaves.
  minReadySeconds: 35
  selector:
    matchLabels:
      app.kubernetes.io/name: packcall
      app: packcall
  template:
    metadata:
      labels:
        app.kubernetes.io/name: packcall
        app: packcall
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Longer than the server's --grace.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # A Service's variables would be named PACKCALL_*, as the server's settings are.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: packcall
              app: packcall
      containers:
        - name: packcall
          image: packcall
          env:
            - {name: PACKCALL_TOKEN_FILE, value: /etc/packcall/token}
            # The kubelet probes the pod's address, not loopback.
            - {name: PACKCALL_HEALTH_LISTEN, value: "0.0.0.0:50052"}
            - {name: PACKCALL_METRICS, value: "0.0.0.0:9464"}
            - {name: PACKCALL_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: direct, containerPort: 50053}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # Covers imports and early hooks, which come before the port opens. Later hooks may take any time.
          startupProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because native code that holds Python's global lock for long looks like a frozen server.
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # The server's thread and memory defaults follow the limits.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: token, mountPath: /etc/packcall, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: token
          secret:
            secretName: packcall-token
        - name: tmp
          emptyDir: {}
