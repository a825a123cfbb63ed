# pgwake as a sidecar of an application, for Kubernetes 1.29 or later. Put in your own images, origin
# and role, and make the Secret:
#   kubectl create secret generic pgwake --from-file=database-url --from-file=jwt-secret
#
# A StatefulSet, since each pgwake needs a slot and a log of its own, and the same ones after a restart.
# With PGWAKE_LOG_URL in place of PGWAKE_SLOT, a Deployment and an emptyDir will do.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shop
spec:
  serviceName: shop-pods
  # A pod that is scaled away leaves its slot, which holds WAL until you drop it.
  replicas: 1
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
    spec:
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: pgwake-init
          image: example.com/pgwake:0.1.0
          args: [init]
          env:
            - { name: PGWAKE_DATABASE_URL_FILE, value: /etc/pgwake/database-url }
          volumeMounts:
            - { name: secrets, mountPath: /etc/pgwake, readOnly: true }
          securityContext: &confined
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
        - name: pgwake
          image: example.com/pgwake:0.1.0
          restartPolicy: Always # Makes it a sidecar.
          args: [serve]
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - { name: PGWAKE_SLOT, value: "pgwake_$(POD_INDEX)" }
            - { name: PGWAKE_DATABASE_URL_FILE, value: /etc/pgwake/database-url }
            - { name: PGWAKE_JWT_SECRET_FILE, value: /etc/pgwake/jwt-secret }
            - { name: PGWAKE_ROLE, value: web }
            - { name: PGWAKE_ALLOW_ORIGIN, value: "https://app.example.com" }
            - { name: PGWAKE_ADMIN_LISTEN, value: "0.0.0.0:7071" }
            - { name: PGWAKE_LOG_FORMAT, value: json }
          ports:
            - { name: sync, containerPort: 7070 }
            - { name: admin, containerPort: 7071 }
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz: a restart does not help while Postgres is away.
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          # This counts for the whole pod. Remove it if the application should get requests without pgwake.
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          volumeMounts:
            - { name: log, mountPath: /var/lib/pgwake }
            - { name: secrets, mountPath: /etc/pgwake, readOnly: true }
          securityContext: *confined
      containers:
        - name: app
          image: example.com/shop:1.0.0
          ports:
            - { name: http, containerPort: 8080 }
      volumes:
        - name: secrets
          secret: { secretName: pgwake, defaultMode: 288 } # 0440
  volumeClaimTemplates:
    - metadata:
        name: log
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          # --retain-bytes, which is 1GiB, with room for a large transaction.
          requests: { storage: 4Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: shop-pods
spec:
  clusterIP: None
  # So that metrics are scraped during an outage too.
  publishNotReadyAddresses: true
  selector: { app: shop }
  ports:
    - { name: admin, port: 7071, targetPort: admin }
---
# Have your ingress end TLS, and send /sync to the port `sync`.
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector: { app: shop }
  ports:
    - { name: http, port: 80, targetPort: http }
    - { name: sync, port: 7070, targetPort: sync }
