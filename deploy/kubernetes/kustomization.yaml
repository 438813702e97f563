# kubectl apply --namespace NAME --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, head.yaml]
# A change to either file restarts the head. Its nodes go on.
configMapGenerator:
  - name: ebbtide
    files: [head.toml, pod.yaml]
