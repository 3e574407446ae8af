# Needs the claim opd-models, which holds a models folder, and the secrets opd-tokens and opd-tls.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: opd
  labels:
    app.kubernetes.io/name: opd
spec:
  # The autoscaler sets the replicas.
  selector:
    matchLabels:
      app.kubernetes.io/name: opd
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: opd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # More than --stop-delay-ms and --stop-timeout-ms together.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: opd
      containers:
        - name: opd
          image: opd
          args:
            # The native protocol is not encrypted, so it stays inside the pod.
            - --listen=ipc:///state/opd.sock
            - --http=*:8000
            - --http-cert=/tls/tls.crt
            - --http-key=/tls/tls.key
            - --grpc=*:8001
            - --grpc-cert=/tls/tls.crt
            - --grpc-key=/tls/tls.key
            - --metrics=*:8002
            - --token-file=/secrets/tokens
            - --models=/models
            - --state-dir=/state
            # Time for every proxy to learn that the pod is leaving.
            - --stop-delay-ms=10000
            - --stop-timeout-ms=30000
          env:
            # For opctl under kubectl exec. On this socket it may also load, unload and tune.
            - name: OPD_URL
              value: ipc:///state/opd.sock
          ports:
            - name: https
              containerPort: 8000
            - name: grpc
              containerPort: 8001
            - name: metrics
              containerPort: 8002
          startupProbe:
            httpGet:
              path: /v2/health/live
              port: https
              scheme: HTTPS
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet:
              path: /v2/health/ready
              port: https
              scheme: HTTPS
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet:
              path: /v2/health/live
              port: https
              scheme: HTTPS
            periodSeconds: 10
            timeoutSeconds: 5
          # opd starts one compute thread for each CPU of the limit.
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              cpu: "2"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
            # Secrets are mounted whole: a subPath would not follow a rotation.
            - name: tls
              mountPath: /tls
              readOnly: true
            - name: tokens
              mountPath: /secrets
              readOnly: true
            - name: state
              mountPath: /state
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: opd-models
            readOnly: true
        - name: tls
          secret:
            secretName: opd-tls
            defaultMode: 0440
        - name: tokens
          secret:
            secretName: opd-tokens
            defaultMode: 0440
        - name: state
          emptyDir: {}
