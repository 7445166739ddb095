apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: btrlog-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: btrlog-gateway
