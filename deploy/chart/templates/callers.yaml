{{- $name := .Release.Name }}
{{- $namespace := .Release.Namespace }}
# The agents answer the bearer of a token whose account may list Services, as the reader may.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-reader}
rules: [{apiGroups: [""], resources: [services], verbs: [list]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}-reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-reader}
subjects: [{kind: ServiceAccount, name: {{ $name }}-reader, namespace: {{ $namespace }}}]
---
# Bind this to those who may read all Services and want to ask the agents.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-ask, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ $name }}-reader], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [ovn-nb-agent, ovnkube-config], verbs: [get]}
---
# The agents make connections, and give their rows and rules, only for an account that may get services/debug.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-debugger}
rules: [{apiGroups: [""], resources: [services/debug], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}-debugger}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-debugger}
subjects: [{kind: ServiceAccount, name: {{ $name }}-debugger, namespace: {{ $namespace }}}]
---
# Bind this too, to those who may run connectivity-test and support-bundle.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-debug, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ $name }}-debugger], verbs: [create]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
