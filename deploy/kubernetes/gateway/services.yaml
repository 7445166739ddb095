# For clients.
apiVersion: v1
kind: Service
metadata:
  name: btrlog-gateway
  labels:
    app.kubernetes.io/name: btrlog-gateway
spec:
  selector:
    app.kubernetes.io/name: btrlog-gateway
  ports:
    - {name: https, port: 443, targetPort: https}
---
# Names each pod, so that the others can pass appends on to it.
apiVersion: v1
kind: Service
metadata:
  name: btrlog-gateway-pods
spec:
  clusterIP: None
  # One that is unready may still hold streams.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: btrlog-gateway
  ports:
    - {name: https, port: 8080}
