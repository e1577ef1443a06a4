# Rendered from deploy/helm by scripts/render-manifests.
auth:
  admin_key: ${ADMIN_KEY}
  api_keys:
  - key: ${APP_KEY}
    name: app
  engine_key: ${ENGINE_KEY}
engines:
- kubernetes:
    port: http
    selector: app=vllm,setting=plain
  name: plain
- kubernetes:
    port: http
    selector: app=vllm,setting=eagle3
  name: eagle3
- kubernetes:
    port: http
    selector: app=vllm,setting=dflash
  name: dflash
state:
  namespace: default
  redis_password: ${REDIS_PASSWORD}
  redis_url: redis://draftgate-redis:6379
tuning:
  mode: advise
version: 1
