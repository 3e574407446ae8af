# For KServe, in place of the other manifests. An InferenceService's storageUri names a models folder.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: opd
spec:
  supportedModelFormats:
    - name: onnx
      version: "1"
  protocolVersions:
    - v2
    - grpc-v2
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      image: opd:0.1.0 # where you pushed the image
      args:
        - --http=*:8080
        - --grpc=*:9000
        - --metrics=*:8002
        # Whoever reaches the pod may use its models. KServe checks nobody by default.
        - --allow-anonymous
        - --models=/mnt/models
        - --stop-delay-ms=10000
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8080
      resources:
        requests:
          cpu: "2"
          memory: 4Gi
        limits:
          cpu: "2"
          memory: 4Gi
      securityContext:
        allowPrivilegeEscalation: false
        runAsNonRoot: true
        capabilities:
          drop: [ALL]
