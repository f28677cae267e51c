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

{{/* The port and the probes of a container, given the port's number. */}}
{{- define "health" -}}
ports: [{name: metrics, containerPort: {{ . }}}]
livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
{{- end }}
