services:
  vllm:
    build:
      context: ..
      args:
        VLLM_TAG: v0.36.0
    command: ["Qwen/Qwen3-8B", "--max-model-len", "16384", "--safe-lock", "max-model-len", "--shutdown-timeout", "30"]
    environment:
      HF_TOKEN:
      VLLM_API_KEY: ${VLLM_API_KEY:?set VLLM_API_KEY, which clients will send}
    ports: ["8000:8000"]
    ipc: host
    stop_grace_period: 60s
    restart: unless-stopped
    volumes:
      - models:/root/.cache
      - profiles:/var/lib/safeserve
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
volumes:
  models:
  profiles:
