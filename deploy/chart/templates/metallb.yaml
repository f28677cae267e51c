{{- $config := include "config" . | fromYaml }}
{{- if $config.metallb }}
{{- $name := .Release.Name }}
{{- $namespace := $config.metallbNamespace | default "metallb-system" }}
# Only the cluster role sees the BGP passwords. The Pods tell it whether MetalLB's controller runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-metallb, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [""], resources: [pods, secrets], verbs: [list, watch]}
  - {apiGroups: [metallb.io], resources: [bgpadvertisements, bgppeers, bfdprofiles, communities], verbs: [list, watch, patch]}
  - {apiGroups: [metallb.io], resources: [ipaddresspools, ipaddresspools/status, l2advertisements], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-metallb, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-metallb}
subjects: [{kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ .Release.Namespace }}}]
{{- end }}
