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
