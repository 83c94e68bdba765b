# Writes a stressed, pinned profile to the Deployment's volume. Run it on the same kind of GPU.
apiVersion: batch/v1
kind: Job
metadata: {name: qwen-tune}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 7200
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      securityContext: {runAsUser: 1000, runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: tune
          image: safeserve:v0.36.0
          command: [safeserve, tune]
          # With the Deployment's own arguments, its pods find the result by themselves.
          args: [Qwen/Qwen3-8B, --max-model-len, "16384", --safe-lock, max-model-len, --shutdown-timeout, "30"]
          env:
            - {name: HOME, value: /var/lib/safeserve/home}
            - {name: USER, value: vllm}
          resources: {limits: {nvidia.com/gpu: 1, memory: 32Gi}}
          volumeMounts:
            - {name: state, mountPath: /var/lib/safeserve}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: qwen-state}}
        - {name: shm, emptyDir: {medium: Memory}}
