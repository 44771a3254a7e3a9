apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [sandboxes.yaml, server.yaml]
images:
  - name: fumehood
    newName: registry.example.com/fumehood/server
    newTag: 0.1.0
configMapGenerator:
  - name: fumehood
    namespace: fumehood-server
    files: [config.toml]
