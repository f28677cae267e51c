{{- $name := .Release.Name }}
{{- $namespace := .Release.Namespace }}
{{- range list "cluster" "node" "reader" }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}-{{ . }}, namespace: {{ $namespace }}}
---
{{- end }}
# All that the nb sidecar and the node helper may do. Pools are for explain, and reviews for its callers.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-read}
rules:
  - {apiGroups: [""], resources: [services, nodes, namespaces], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [crd.antrea.io], resources: [externalippools], verbs: [list, watch]}
  {{- if (.Values.metallb).enabled }}
  - {apiGroups: [metallb.io], resources: [ipaddresspools, l2advertisements], verbs: [list, watch]}
  {{- end }}
  - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- if .Values.egress.enabled }}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [k8s.ovn.org], resources: [egressservices], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}-read}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-read}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ $namespace }}}
  - {kind: ServiceAccount, name: {{ $name }}-node, namespace: {{ $namespace }}}
  {{- range .Values.sidecarAccounts }}
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .namespace }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-write}
rules:
  - {apiGroups: [""], resources: [services, services/status], verbs: [patch]}
  {{- if .Values.handOverNamespaces }}
  - {apiGroups: [""], resources: [services], verbs: [get]}
  {{- end }}
  - {apiGroups: [""], resources: [events], verbs: [create, get, patch]}
  - {apiGroups: [crd.antrea.io], resources: [externalippools, externalippools/status], verbs: [patch]}
  {{- if (.Values.metallb).enabled }}
  # Not a Role, because the namespace of frr-k8s need not exist.
  - {apiGroups: [frrk8s.metallb.io], resources: [frrconfigurations], verbs: [list, watch, create, update, delete]}
  {{- end }}
  {{- if .Values.egress.enabled }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [k8s.ovn.org], resources: [egressservices/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}-write}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-write}
subjects: [{kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ $namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-lease, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ovn-nb-agent], verbs: [get, update]}
  {{- if .Values.handOverNamespaces }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-lease, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects: [{kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ $namespace }}}]
