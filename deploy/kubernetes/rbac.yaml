apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebbtide
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ebbtide
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, get, list, watch]
  # Each node's token. Kubernetes deletes it with the node's pod.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ebbtide
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ebbtide}
subjects:
  - {kind: ServiceAccount, name: ebbtide}
