apiVersion: v1
kind: Service
metadata:
  name: tensorwell
spec:
  selector: {app.kubernetes.io/name: tensorwell}
  # A pod must reach the store that it maps, which is its own node's.
  internalTrafficPolicy: Local
  ports:
    - {name: http, port: 8470, targetPort: http}
