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
  - {apiGroups: [metallb.io], resources: [servicel2statuses, servicebgpstatuses, configurationstates], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [metallb.io], resources: [servicel2statuses/status, servicebgpstatuses/status, configurationstates/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-metallb, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-metallb}
subjects: [{kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ .Release.Namespace }}}]
{{- $frrK8s := $config.frrK8sNamespace | default "frr-k8s-system" }}
{{- $copies := .Values.metallb.copyPasswords | toString }}
{{- if and (ne $frrK8s $namespace) (or (eq $copies "true") (and (ne $copies "false") (lookup "v1" "Namespace" "" $frrK8s))) }}
---
# frr-k8s reads Secrets only in its own namespace, so the cluster role keeps a copy of each password there.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-passwords, namespace: {{ $frrK8s }}}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-passwords, namespace: {{ $frrK8s }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-passwords}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-cluster, namespace: {{ .Release.Namespace }}}
  - {kind: ServiceAccount, name: {{ $name }}-uninstall, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- end }}
