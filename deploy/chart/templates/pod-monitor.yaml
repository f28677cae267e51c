{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}, labels: {{ toJson .Values.podMonitor.labels }}}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: ovn-nb-agent}}
  podMetricsEndpoints:
    - port: metrics
      relabelings: [{sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}]
{{- end }}
