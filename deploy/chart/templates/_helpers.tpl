{{/* The flags that all roles must agree on. */}}
{{- define "sharedArgs" -}}
- --services={{ .Values.services }}
{{- if .Values.egress.enabled }}
- --egress
{{- end }}
{{- with .Values.egress.networks }}
- --egress-networks={{ join "," . }}
{{- end }}
{{- if (.Values.metallb).enabled }}
- --metallb
- --metallb-namespace={{ .Values.metallb.namespace | default "metallb-system" }}
- --frr-k8s-namespace={{ .Values.metallb.frrK8sNamespace | default "frr-k8s-system" }}
{{- with .Values.metallb.class }}
- --metallb-class={{ . }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* These override the variables that the kubelet sets. */}}
{{- define "apiServerEnv" -}}
{{- if (.Values.apiServer).host -}}
- {name: KUBERNETES_SERVICE_HOST, value: {{ quote .Values.apiServer.host }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ quote (.Values.apiServer.port | default 6443) }}}
{{- end }}
{{- end }}

{{/* These three give a container the cluster key. Without the Secret its pod would not start. */}}
{{- define "keyArg" -}}
{{- if (.Values.liveness).enabled -}}
- --cluster-key-file=/etc/ovn-nb-agent/key
{{- end }}
{{- end }}

{{- define "keyMount" -}}
{{- if (.Values.liveness).enabled -}}
- {name: cluster-key, mountPath: /etc/ovn-nb-agent, readOnly: true}
{{- end }}
{{- end }}

{{- define "keyVolume" -}}
{{- if (.Values.liveness).enabled -}}
- name: cluster-key
  secret: {secretName: {{ .Values.liveness.existingSecret | default (printf "%s-cluster-key" .Release.Name) | quote }}}
{{- end }}
{{- end }}

{{/* The port and the probes of a container, given the port's number. */}}
{{- define "health" -}}
ports: [{name: metrics, containerPort: {{ . }}}]
livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 10, failureThreshold: 18}
readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
{{- end }}

{{- define "image" -}}
{{- if kindIs "string" .Values.image -}}
image: {{ quote .Values.image }}
{{- else -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "clusterTolerations" -}}
{{ .Values.cluster.tolerations | default (list (dict "key" "node-role.kubernetes.io/control-plane" "effect" "NoSchedule")) | toJson }}
{{- end }}

{{- define "unprivileged" -}}
{runAsNonRoot: true, runAsUser: 65534, readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}
