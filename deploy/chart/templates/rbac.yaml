{{- $config := include "config" . | fromYaml }}
{{- $name := .Release.Name }}
{{- $namespace := .Release.Namespace }}
{{- range list "cluster" "node" "reader" "debugger" }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}-{{ . }}, namespace: {{ $namespace }}}
---
{{- end }}
# What every part may read. Pools are for explain, and reviews for its callers.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-read}
rules:
  - {apiGroups: [""], resources: [services, nodes, namespaces], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [crd.antrea.io], resources: [externalippools], verbs: [list, watch]}
  {{- if $config.metallb }}
  - {apiGroups: [metallb.io], resources: [ipaddresspools, l2advertisements], verbs: [list, watch]}
  {{- end }}
  - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- if $config.egress }}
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
  {{- include "sidecarSubjects" . | nindent 2 }}
---
# A node agent wakes an idled Service with an Event.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-wake}
rules: [{apiGroups: [""], resources: [events], verbs: [create, get, patch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}-wake}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-wake}
subjects: [{kind: ServiceAccount, name: {{ $name }}-node, namespace: {{ $namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-write}
rules:
  - {apiGroups: [""], resources: [services, services/status], verbs: [patch]}
  # What a hand-over would take away.
  - {apiGroups: [k8s.ovn.org], resources: [egressservices, clusternetworkconnects], verbs: [list]}
  {{- if $config.installCrds }}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [egressservices.k8s.ovn.org, externalippools.crd.antrea.io]
    verbs: [get, create, patch]
  {{- end }}
  - {apiGroups: [""], resources: [events], verbs: [create, get, patch]}
  - {apiGroups: [crd.antrea.io], resources: [externalippools, externalippools/status], verbs: [patch]}
  {{- if $config.metallb }}
  # Not a Role, because the namespace of frr-k8s need not exist.
  - {apiGroups: [frrk8s.metallb.io], resources: [frrconfigurations], verbs: [list, watch, create, update, delete]}
  {{- end }}
  {{- if $config.egress }}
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
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $config.leaseName | default "ovn-nb-agent" | quote }}], verbs: [get, update]}
  {{- with $config.clusterKeySecret }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-lease, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects: [{kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ $namespace }}}]
---
# The leader asks the nodes to confirm each step of a hand-over.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-cluster-ask, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-ask}
subjects: [{kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ $namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-config, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [ovn-nb-agent, ovn-nb-agent-uninstall], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-config, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-config}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ $namespace }}}
  - {kind: ServiceAccount, name: {{ $name }}-node, namespace: {{ $namespace }}}
  {{- include "sidecarSubjects" . | nindent 2 }}
