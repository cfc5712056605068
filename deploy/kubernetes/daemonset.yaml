apiVersion: v1
kind: Namespace
metadata:
  name: commprobe
  labels:
    # The stricter levels allow neither hostPID nor these capabilities.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: commprobe-agent
  namespace: commprobe
  labels:
    app.kubernetes.io/name: commprobe-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: commprobe-agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: commprobe-agent
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # The kernel's events carry the host's pids, and jobs are found in the host's /proc.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: agent
          # Build deploy/Containerfile, push it to your registry, and name it here.
          image: registry.example.com/commprobe:0.1.0
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          args: [agent, --host, "$(NODE_NAME)", --listen, "0.0.0.0:9464", --dump-dir, /var/lib/commprobe, --dump-quota, 1G]
          ports:
            - name: metrics
              containerPort: 9464
          readinessProbe:
            httpGet:
              path: /healthz
              port: metrics
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 5
          # A CPU limit would throttle the agent, and it would lose events.
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              memory: 512Mi
          securityContext:
            # Kubernetes gives added capabilities to no other user.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # BPF and PERFMON load and attach the scheduler's probes. DAC_READ_SEARCH lists another
              # user's descriptors, and SYS_PTRACE opens the tap's rings among them.
              add: [BPF, PERFMON, DAC_READ_SEARCH, SYS_PTRACE]
            seccompProfile:
              type: RuntimeDefault
            # The default profile hides the /proc entries of privileged pods, which RDMA jobs often are.
            appArmorProfile:
              type: Unconfined
          volumeMounts:
            - name: dumps
              mountPath: /var/lib/commprobe
      volumes:
        - name: dumps
          # So that dumps outlast the pod. --dump-quota bounds them.
          hostPath:
            path: /var/lib/commprobe
            type: DirectoryOrCreate
