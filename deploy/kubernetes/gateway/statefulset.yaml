# A gateway has no state, but only a StatefulSet gives its pods names that one certificate can cover.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: btrlog-gateway
spec:
  replicas: 2
  serviceName: btrlog-gateway-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: btrlog-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: btrlog-gateway
    spec:
      serviceAccountName: btrlog
      # The Services would add variables that start with BTRLOG_, as options do.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: btrlog-gateway
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: btrlog
          args:
            - serve
            # Both families. On a kernel without IPv6, write 0.0.0.0.
            - --listen=[::]:8080
            - --advertise=https://$(POD_NAME).btrlog-gateway-pods.$(POD_NAMESPACE).svc:8080
            - --secret=/etc/btrlog/secret
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            - --tls-ca=/etc/tls/ca.crt
          envFrom:
            - configMapRef: {name: btrlog}
            - secretRef: {name: btrlog-store, optional: true}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - {name: https, containerPort: 8080}
          # No liveness probe: /health fails while the store is down, which no restart would mend.
          readinessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          # The limit has room for the gateway's bounds on bodies and read-ahead.
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: secret, mountPath: /etc/btrlog, readOnly: true}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
      volumes:
        # 288 is 0440.
        - name: secret
          secret: {secretName: btrlog-secret, defaultMode: 288}
        - name: tls
          secret: {secretName: btrlog-gateway-tls, defaultMode: 288}
