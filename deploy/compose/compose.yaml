# One host with eight MI300X: the gateway launches and retunes the engines of policy/policy.yaml.
#   APP_KEY=... ADMIN_KEY=... docker compose -f deploy/compose/compose.yaml up --build
name: draftgate

services:
  gateway:
    build: {context: ../.., target: rocm}
    init: true
    restart: unless-stopped
    stop_grace_period: 45s  # 25 s to drain requests, then 10 s for the engines to stop
    ports: ["8000:8000"]
    devices: [/dev/kfd, /dev/dri]
    group_add: [video]
    ipc: host
    cap_add: [SYS_PTRACE]
    security_opt: [seccomp=unconfined]
    environment:
      APP_KEY: ${APP_KEY:?set APP_KEY to the key that clients will send}
      ADMIN_KEY: ${ADMIN_KEY:?set ADMIN_KEY to the key for the dashboard and the admin routes}
      HF_TOKEN: ${HF_TOKEN:-}
      DRAFTGATE_STATE__REDIS_URL: redis://redis:6379
    volumes:
      - ./policy:/etc/draftgate:ro  # the folder, since a mounted file does not follow an editor's save
      - state:/var/lib/draftgate
      - cache:/root/.cache  # checkpoints and compiled kernels, which make a restart quick
    depends_on: [redis]

  redis:
    image: redis:7-alpine
    command: [redis-server, --appendonly, "yes"]
    restart: unless-stopped
    volumes: ["redis:/data"]
    healthcheck: {test: [CMD, redis-cli, ping]}

volumes:
  state:
  cache:
  redis:
