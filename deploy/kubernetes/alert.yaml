# Posts to a webhook when a subject's complaints rise. Replicas coordinate through Kafka, so a rollout repeats nothing.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moodwire-alert
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: moodwire-alert}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moodwire-alert}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: alert
          image: moodwire-trainer
          args: [alert, --log-format, json]
          envFrom:
            - configMapRef: {name: moodwire}
            - secretRef: {name: moodwire, optional: true}
          env:
            - name: MOODWIRE_WEBHOOK_URL # Without this Secret, alerts are printed in the pod's log.
              valueFrom:
                secretKeyRef: {name: moodwire-webhook, key: url, optional: true}
          ports:
            - {name: metrics, containerPort: 9464}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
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
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: scratch, emptyDir: {}}
