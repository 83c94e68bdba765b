# Profiles, search progress and the model cache. Replicas may share it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: qwen-state}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: qwen}
spec:
  replicas: 2
  # By default the new pod would come first, and wait for a third GPU.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  progressDeadlineSeconds: 2400
  selector: {matchLabels: {app: qwen}}
  template:
    metadata: {labels: {app: qwen}}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60  # --shutdown-timeout, and 20 s for vLLM to end its workers
      securityContext: {runAsUser: 1000, runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: vllm
          image: safeserve:v0.36.0  # built from the Dockerfile
          # The lock keeps a rolling update from swapping a healthy pod for one that rejects long prompts.
          args: [Qwen/Qwen3-8B, --max-model-len, "16384", --safe-lock, max-model-len, --shutdown-timeout, "30"]
          env:
            - {name: HOME, value: /var/lib/safeserve/home}
            - {name: USER, value: vllm}
            - {name: SAFESERVE_EVENTS, value: "-"}
            - {name: SAFESERVE_METRICS, value: ":9400"}  # for alerts.yaml
          ports: [{name: http, containerPort: 8000}, {name: metrics, containerPort: 9400}]
          resources: {limits: {nvidia.com/gpu: 1, memory: 32Gi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          # Six attempts of five minutes. If it runs out anyway, the next container resumes the search.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 180}
          # /health says 200 while the engine hangs. This check, new in vLLM 0.35, waits 20 s for it.
          readinessProbe: {httpGet: {path: /health_generate, port: http}, periodSeconds: 5, timeoutSeconds: 25, failureThreshold: 2}
          # Long enough for a restart after an OOM while serving; readiness takes the pod out of rotation meanwhile.
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 60}
          volumeMounts:
            - {name: state, mountPath: /var/lib/safeserve}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: qwen-state}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: qwen}
spec:
  selector: {app: qwen}
  ports: [{port: 8000, targetPort: http}]
