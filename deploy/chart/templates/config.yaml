apiVersion: v1
kind: ConfigMap
metadata: {name: ovn-nb-agent, namespace: {{ .Release.Namespace }}}
data:
  config.yaml: |
    {{- include "config" . | nindent 4 }}
