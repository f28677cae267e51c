{{- if and .Values.liveness.enabled (not .Values.liveness.existingSecret) }}
{{- $name := printf "%s-cluster-key" .Release.Name }}
{{- $present := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- /* Without a cluster to look at, each rendering would have another key. The cluster role makes one then. */}}
{{- if include "seesCluster" . }}
data:
  key: {{ ($present.data).key | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- end }}
