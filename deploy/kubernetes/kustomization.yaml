apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - statefulset.yaml
  - service.yaml
  - servicemonitor.yaml
  - prometheusrule.yaml

# Add `newName` with the registry path to which you pushed the image.
images:
  - name: trainer-watcher
    newTag: 0.2.0
