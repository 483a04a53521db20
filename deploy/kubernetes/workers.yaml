# A StatefulSet, because its pods keep their names: a restarted worker takes over its own partitions and transaction.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: moodwire-worker
spec:
  serviceName: moodwire-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: moodwire-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moodwire-worker}
    spec:
      enableServiceLinks: false # A service named moodwire-metrics would set MOODWIRE_METRICS_PORT.
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: moodwire
          args: [worker, --log-format, json]
          envFrom:
            - configMapRef: {name: moodwire}
            - secretRef: {name: moodwire, optional: true}
          env:
            - name: MOODWIRE_INSTANCE_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: metrics, containerPort: 9464}
          volumeMounts:
            - {name: scratch, mountPath: /tmp} # Protobuf schemas are compiled there.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: scratch, emptyDir: {}}
---
# Its name resolves to every worker, ready or not, which is how Prometheus can find them.
apiVersion: v1
kind: Service
metadata:
  name: moodwire-worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: moodwire-worker}
  ports:
    - {name: metrics, port: 9464}
