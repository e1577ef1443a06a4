# kubectl create secret generic draftgate --from-literal=APP_KEY=... --from-literal=ADMIN_KEY=... \
#   --from-literal=ENGINE_KEY=... --from-literal=REDIS_PASSWORD=...
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml, redis.yaml, engines.yaml, rbac.yaml]
images:
  - {name: draftgate, newName: draftgate, newTag: 0.1.0}  # name your registry in newName
  - {name: vllm/vllm-openai-rocm, newTag: v0.35.0}
configMapGenerator:
  - name: draftgate
    files: [policy.yaml]
    options: {disableNameSuffixHash: true}  # replicas reload a changed policy without a restart
