# The namespace that sandboxes run in, and the only one where the server has rights. Put nothing else in it: whoever
# may create a pod can read its Secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: fumehood-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: fumehood, namespace: fumehood-sandboxes }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [create, delete, list, watch] }
  # The wire. A WebSocket begins as a `get`.
  - { apiGroups: [""], resources: [pods/exec], verbs: [create, get] }
  # Persistent sandboxes.
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create, delete, get, list] }
  # Why a pod does not start.
  - { apiGroups: [""], resources: [events], verbs: [list] }
  # Whether a plain pod's network is closed.
  - { apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list] }
  # Without this rule the server makes plain pods, even where agent-sandbox is installed.
  - { apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [create, delete, list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: fumehood, namespace: fumehood-sandboxes }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: fumehood }
subjects:
  - { kind: ServiceAccount, name: fumehood, namespace: fumehood-server }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: deny-all, namespace: fumehood-sandboxes }
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# For 100 sandboxes with the default limits.
apiVersion: v1
kind: ResourceQuota
metadata: { name: fumehood, namespace: fumehood-sandboxes }
spec:
  hard:
    pods: "100"
    requests.cpu: "51"
    requests.memory: 102Gi
    persistentvolumeclaims: "50"
    requests.storage: 500Gi
