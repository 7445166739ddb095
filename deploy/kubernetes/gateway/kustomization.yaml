# Two gateways for S2's API. They need the secret btrlog-gateway-tls: see docs/operating/deployment.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - services.yaml
  - statefulset.yaml
  - poddisruptionbudget.yaml
