{{/* "true" under helm install, upgrade and Flux. Empty under helm template and Argo CD, which see no cluster. */}}
{{- define "seesCluster" -}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}true{{ end }}
{{- end }}

{{/* The settings among some flags, as YAML. It takes the flags, and the table in flags.json. */}}
{{- define "settingsInFlags" -}}
{{- $settings := dict }}
{{- range $at, $word := .words }}
  {{- $parts := splitn "=" 2 $word }}
  {{- with get $.table $parts._0 }}
    {{- $value := $parts._1 }}
    {{- $next := index (append $.words "-") (add1 $at) }}
    {{- if not (or (contains "=" $word) (eq .type "boolean") (hasPrefix "-" $next)) }}
      {{- $value = $next }}
    {{- end }}
    {{- if eq .type "boolean" }}
      {{- $_ := set $settings .key (ne (toString $value) "false") }}
    {{- else if eq .type "array" }}
      {{- $_ := set $settings .key (concat (get $settings .key | default list) ($value | default "" | splitList "," | compact) | default list) }}
    {{- else }}
      {{- $_ := set $settings .key $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $settings }}
{{- end }}

{{/* The text of config.yaml. Later sources win: the named values, then config, then extraArgs. */}}
{{- define "config" -}}
{{- $config := dict "release" .Release.Name "services" .Values.services "installCrds" true }}
{{- $named := dict
  "handOverNamespaces" .Values.handOverNamespaces
  "egress" .Values.egress.enabled
  "egressNetworks" .Values.egress.networks
  "metallb" .Values.metallb.enabled }}
{{- if .Values.metallb.enabled }}
  {{- $_ := set $named "metallbNamespace" .Values.metallb.namespace }}
  {{- $_ := set $named "metallbClass" .Values.metallb.class }}
  {{- $_ := set $named "frrK8sNamespace" .Values.metallb.frrK8sNamespace }}
{{- end }}
{{- if and .Values.liveness.enabled (not .Values.liveness.existingSecret) }}
  {{- $_ := set $named "clusterKeySecret" (printf "%s-cluster-key" .Release.Name) }}
{{- end }}
{{- range $key, $value := $named }}
  {{- if $value }}{{ $_ := set $config $key $value }}{{ end }}
{{- end }}
{{- $table := .Files.Get "flags.json" | fromJson }}
{{- $ofAll := include "settingsInFlags" (dict "words" .Values.extraArgs "table" $table) | fromYaml }}
{{- $ofCluster := include "settingsInFlags" (dict "words" .Values.cluster.extraArgs "table" $table) | fromYaml }}
{{- /* Nodes ignore these, and the commands need them. */}}
{{- $ofCluster = pick $ofCluster "leaseName" "leaseNamespace" "claimClassless" "ignoreExcludeLb" }}
{{- if and .Values.egress.networks $ofAll.egressNetworks }}
  {{- $_ := set $ofAll "egressNetworks" (concat .Values.egress.networks $ofAll.egressNetworks) }}
{{- end }}
{{- range list .Values.config $ofAll $ofCluster }}
  {{- range $key, $value := . }}{{ $_ := set $config $key $value }}{{ end }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* These three give a container the settings. It is in the environment so that kubectl exec has it too. */}}
{{- define "configEnv" -}}
- {name: OVN_NB_AGENT_CONFIG, value: /etc/ovn-nb-agent-config/config.yaml}
{{- end }}

{{- define "configMount" -}}
- {name: config, mountPath: /etc/ovn-nb-agent-config, readOnly: true}
{{- end }}

{{- define "configVolume" -}}
- {name: config, configMap: {name: ovn-nb-agent}}
{{- end }}

{{/* A part reads its settings when it starts, so its pod is replaced when they change. */}}
{{- define "configChecksum" -}}
{ovn-nb-agent/config: {{ include "config" . | sha256sum | trunc 16 | quote }}}
{{- end }}

{{- define "extraArgs" -}}
{{- range . }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* A flag replaces a list in the settings, so one among extraArgs is given the named value's entries too. */}}
{{- define "sharedArgs" -}}
{{- include "extraArgs" .Values.extraArgs }}
{{- if and .Values.egress.networks (contains "--egress-networks" (toJson .Values.extraArgs)) }}
- {{ printf "--egress-networks=%s" (join "," .Values.egress.networks) | quote }}
{{- end }}
{{- end }}

{{/* The subjects of a binding for the sidecars. Any other namespace than the release's must be asked for. */}}
{{- define "sidecarSubjects" -}}
{{- $accounts := .Values.sidecarAccounts }}
{{- if and (kindIs "invalid" $accounts) (eq .Release.Namespace "ovn-kubernetes") }}
  {{- $accounts = list (dict "namespace" "ovn-kubernetes" "name" "ovnkube-master") }}
{{- end }}
{{- range $accounts }}
- {kind: ServiceAccount, name: {{ quote .name }}, namespace: {{ quote .namespace }}}
{{- end }}
{{- end }}

{{/* These override the variables that the kubelet sets. */}}
{{- define "apiServerEnv" -}}
{{- if .Values.apiServer.host -}}
- {name: KUBERNETES_SERVICE_HOST, value: {{ quote .Values.apiServer.host }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ quote .Values.apiServer.port }}}
{{- end }}
{{- end }}

{{/* These three give a container the cluster key. */}}
{{- define "keyArg" -}}
{{- if .Values.liveness.enabled -}}
- --cluster-key-file=/etc/ovn-nb-agent/key
{{- end }}
{{- end }}

{{- define "keyMount" -}}
{{- if .Values.liveness.enabled -}}
- {name: cluster-key, mountPath: /etc/ovn-nb-agent, readOnly: true}
{{- end }}
{{- end }}

{{- define "keyVolume" -}}
{{- if .Values.liveness.enabled -}}
- name: cluster-key
  secret: {secretName: {{ .Values.liveness.existingSecret | default (printf "%s-cluster-key" .Release.Name) | quote }}, optional: true}
{{- end }}
{{- end }}

{{/* The port and the probes of a container, given the port's number. */}}
{{- define "health" -}}
ports: [{name: metrics, containerPort: {{ . }}}]
livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 10, failureThreshold: 18}
readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
{{- end }}

{{- define "image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{- define "clusterTolerations" -}}
{{ .Values.cluster.tolerations | default (list (dict "key" "node-role.kubernetes.io/control-plane" "effect" "NoSchedule")) | toJson }}
{{- end }}

{{- define "unprivileged" -}}
{runAsNonRoot: true, runAsUser: 65534, readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}
