# The template of a node's pod. ebbtide adds the name, command, token and resources.
apiVersion: v1
kind: Pod
metadata:
  labels: {app.kubernetes.io/name: ebbtide, app.kubernetes.io/component: node}
spec:
  # The pod's pause process then reaps whatever processes tasks leave behind.
  shareProcessNamespace: true
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: node
      image: registry.example.org/ebbtide:0.1.0
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
