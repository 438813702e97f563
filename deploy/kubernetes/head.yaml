apiVersion: v1
kind: Service
metadata:
  name: ebbtide
spec:
  selector: {app.kubernetes.io/name: ebbtide, app.kubernetes.io/component: head}
  ports:
    - {name: ebbtide, port: 7711}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ebbtide
spec:
  serviceName: ebbtide
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: ebbtide, app.kubernetes.io/component: head}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ebbtide, app.kubernetes.io/component: head}
    spec:
      serviceAccountName: ebbtide
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: head
          image: registry.example.org/ebbtide:0.1.0
          command: [ebbtide, head]
          args:
            - --config=/etc/ebbtide/head.toml
            - --listen=0.0.0.0:7711
            - --advertise=ebbtide  # Nodes reach the head by the Service's name.
            - --metrics=0.0.0.0:7713  # It takes no token, so the Service leaves it out.
          env:
            # The state folder is /state/ebbtide, for commands under `kubectl exec` too.
            - {name: XDG_STATE_HOME, value: /state}
          ports:
            - {name: ebbtide, containerPort: 7711}
            - {name: metrics, containerPort: 7713}
          # The head waits 2 s for its own loop before it answers that it is stuck.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/ebbtide, readOnly: true}
            - {name: state, mountPath: /state}
      volumes:
        - name: config
          configMap: {name: ebbtide}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
