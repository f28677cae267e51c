{{- /* The account and its rights exist only while the hook runs. */}}
{{- define "uninstallMetadata" -}}
name: {{ .Release.Name }}-uninstall
annotations: {helm.sh/hook: pre-delete, helm.sh/hook-weight: "-1", helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded,hook-failed"}
{{- end }}
{{- $name := .Release.Name }}
{{- $namespace := .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ $namespace }}
  {{- include "uninstallMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "uninstallMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [services, nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [namespaces, pods], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
  - {apiGroups: [k8s.ovn.org], resources: [egressservices], verbs: [list, watch]}
  - {apiGroups: [crd.antrea.io], resources: [externalippools], verbs: [list, patch]}
  {{- if (.Values.metallb).enabled }}
  - {apiGroups: [metallb.io], resources: [ipaddresspools], verbs: [list, patch]}
  - {apiGroups: [frrk8s.metallb.io], resources: [frrconfigurations], verbs: [list, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ $namespace }}
  {{- include "uninstallMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ $name }}-reader], verbs: [create]}
  - {apiGroups: [apps], resources: [deployments, daemonsets], resourceNames: [{{ $name }}-cluster, {{ $name }}-node], verbs: [patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ovn-nb-agent], verbs: [delete]}
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  {{- if eq . "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  {{- include "uninstallMetadata" $ | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: {{ $name }}-uninstall}
subjects: [{kind: ServiceAccount, name: {{ $name }}-uninstall, namespace: {{ $namespace }}}]
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-uninstall
  namespace: {{ $namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: {{ $name }}-uninstall
      restartPolicy: Never
      # It must not depend on the Services that it moves.
      hostNetwork: true
      nodeSelector: {{ toJson .Values.cluster.nodeSelector }}
      tolerations: {{ include "clusterTolerations" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: uninstall
          {{- include "image" . | nindent 10 }}
          args:
            - uninstall
            - --release={{ $name }}
            {{- include "sharedArgs" . | nindent 12 }}
            {{- range (.Values.uninstall).extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "apiServerEnv" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{ include "unprivileged" . }}
