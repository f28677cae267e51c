{{- $config := include "config" . | fromYaml }}
{{- /* The account and its rights exist only while the hook runs. */}}
{{- define "uninstallMetadata" -}}
name: {{ .Release.Name }}-uninstall
annotations: {helm.sh/hook: pre-delete, helm.sh/hook-weight: "-1", helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded,hook-failed"}
{{- end }}
{{- $name := .Release.Name }}
{{- $namespace := .Release.Namespace }}
{{- $hook := .Values.uninstall.hook | toString }}
{{- if or (eq $hook "true") (and (ne $hook "false") (include "seesCluster" .)) }}
# This calls off an uninstall that did not end: Helm replaces that one's ConfigMap, and deletes this.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ovn-nb-agent-uninstall
  namespace: {{ $namespace }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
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
  - {apiGroups: [k8s.ovn.org], resources: [egressservices, clusternetworkconnects], verbs: [list, watch]}
  - {apiGroups: [crd.antrea.io], resources: [externalippools], verbs: [list, patch]}
  {{- if $config.metallb }}
  - apiGroups: [metallb.io]
    resources: [ipaddresspools, l2advertisements, bgpadvertisements, bgppeers, bfdprofiles, communities]
    verbs: [list, watch, patch]
  - {apiGroups: [metallb.io], resources: [servicel2statuses, servicebgpstatuses, configurationstates], verbs: [list, delete]}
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
  - {apiGroups: [""], resources: [configmaps], resourceNames: [ovn-nb-agent, ovnkube-config], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [ovn-nb-agent-uninstall], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $config.leaseName | default "ovn-nb-agent" | quote }}], verbs: [delete]}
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
            - --namespace={{ $namespace }}
            {{- include "sharedArgs" . | nindent 12 }}
            {{- include "extraArgs" .Values.uninstall.extraArgs | nindent 12 }}
          env:
            {{- include "apiServerEnv" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{ include "unprivileged" . }}
{{- end }}
