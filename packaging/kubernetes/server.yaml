# One server. docs/kubernetes.md has the Secrets that it needs, and docs/scale.md how to run several.
apiVersion: v1
kind: Namespace
metadata:
  name: fumehood-server
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: fumehood, namespace: fumehood-server }
---
apiVersion: v1
kind: Service
metadata: { name: fumehood, namespace: fumehood-server }
spec:
  selector: { app.kubernetes.io/name: fumehood }
  ports: [{ name: https, port: 443, targetPort: https }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: fumehood, namespace: fumehood-server }
spec:
  # A sandbox is known only to the server that made it, so replicas cannot share this Service.
  replicas: 1
  serviceName: fumehood
  selector:
    matchLabels: { app.kubernetes.io/name: fumehood }
  template:
    metadata:
      labels: { app.kubernetes.io/name: fumehood }
    spec:
      serviceAccountName: fumehood
      enableServiceLinks: false
      # More than --drain-seconds.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: fumehood
          image: fumehood
          args:
            - serve
            - --listen=0.0.0.0:7411
            - --allow-host=fumehood.fumehood-server.svc
            - --tls-cert=/run/fumehood/tls/tls.crt
            - --tls-key=/run/fumehood/tls/tls.key
            - --log-format=json
          env:
            - { name: FUMEHOOD_CONFIG, value: /run/fumehood/config/config.toml }
            - { name: REGISTRY_AUTH_FILE, value: /run/fumehood/registry/.dockerconfigjson }
          ports: [{ name: https, containerPort: 7411 }]
          readinessProbe:
            httpGet: { path: /healthz, port: https, scheme: HTTPS, httpHeaders: [{ name: Host, value: localhost }] }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: https, scheme: HTTPS, httpHeaders: [{ name: Host, value: localhost }] }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/fumehood }
            - { name: tmp, mountPath: /tmp }
            - { name: config, mountPath: /run/fumehood/config, readOnly: true }
            - { name: tls, mountPath: /run/fumehood/tls, readOnly: true }
            - { name: registry, mountPath: /run/fumehood/registry, readOnly: true }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: config, configMap: { name: fumehood } }
        - { name: tls, secret: { secretName: fumehood-tls } }
        - { name: registry, secret: { secretName: fumehood-registry, optional: true } }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 100Gi } }
