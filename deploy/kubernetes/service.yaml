apiVersion: v1
kind: Service
metadata:
  name: opd
  labels:
    app.kubernetes.io/name: opd
spec:
  selector:
    app.kubernetes.io/name: opd
  ports:
    - name: https
      port: 8000
      targetPort: https
      appProtocol: https
    # Inside TLS, which a mesh must pass through.
    - name: grpc
      port: 8001
      targetPort: grpc
      appProtocol: tls
    - name: metrics
      port: 8002
      targetPort: metrics
      appProtocol: https
