{{/* The flags that all roles must agree on. */}}
{{- define "sharedArgs" -}}
- --services={{ .Values.services }}
{{- if .Values.egress.enabled }}
- --egress
{{- end }}
{{- with .Values.egress.networks }}
- --egress-networks={{ join "," . }}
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

{{/* The port and the probes of a container, given the port's number. */}}
{{- define "health" -}}
ports: [{name: metrics, containerPort: {{ . }}}]
livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
{{- end }}
