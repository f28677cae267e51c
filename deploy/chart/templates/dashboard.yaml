{{- if .Values.dashboard.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $service := "{{service_namespace}}/{{service_name}}" }}
{{- $panels := list }}
{{- range $at, $panel := list
  (list "New connections, of the ten busiest Services" "cps" "topk(10, sum by (service_namespace, service_name) (rate(ovn_nb_agent_service_connections_total[5m])))" $service)
  (list "Rejected connections" "cps" "topk(10, sum by (service_namespace, service_name) (rate(ovn_nb_agent_service_rejected_connections_total[5m])) > 0)" $service)
  (list "Packets from clients" "pps" "topk(10, sum by (service_namespace, service_name) (rate(ovn_nb_agent_service_packets_total[5m])))" $service)
  (list "Bytes from clients" "Bps" "topk(10, sum by (service_namespace, service_name) (rate(ovn_nb_agent_service_bytes_total[5m])))" $service)
  (list "New connections of $service, by node" "cps" "sum by (node) (rate(ovn_nb_agent_service_connections_total{service_namespace=\"$namespace\", service_name=\"$service\"}[5m]))" "{{node}}")
  (list "New connections of $service, by backend" "cps" "sum by (backend) (rate(ovn_nb_agent_service_backend_connections_total{service_namespace=\"$namespace\", service_name=\"$service\"}[5m]))" "{{backend}}")
  (list "Agents that are not ready" "short" "count(ovn_nb_agent_ready == 0) or vector(0)")
  (list "From an endpoint change to NB, 99th percentile" "s" "histogram_quantile(0.99, sum by (le) (rate(ovn_nb_agent_programming_duration_seconds_bucket[5m])))")
  (list "Transactions" "ops" "sum by (outcome) (rate(ovn_nb_agent_transactions_total[5m]))")
  (list "Owners that wait" "short" "max(ovn_nb_agent_queue_depth)")
  (list "Owners whose rows NB refuses" "short" "max(ovn_nb_agent_failing_owners)")
  (list "Repairs of changed rows" "ops" "sum(rate(ovn_nb_agent_drift_repairs_total[5m]))")
  (list "Failures to apply a node's rules" "ops" "sum by (node) (rate(ovn_nb_agent_host_apply_failures_total[5m])) > 0")
  (list "Announced addresses" "short" "sum by (node) (ovn_nb_agent_announced_addresses) > 0")
  (list "Ejected nodes" "short" "max(ovn_nb_agent_ejected_nodes)")
  (list "Nodes that are fenced" "short" "sum(ovn_nb_agent_fenced)")
  (list "Failovers in the last hour" "short" "sum(increase(ovn_nb_agent_failovers_total[1h]))")
  (list "Use of pools" "percentunit" "max by (pool) (ovn_nb_agent_pool_used_addresses / ovn_nb_agent_pool_addresses)") }}
{{- $panels = append $panels (dict "id" (add1 $at) "type" "timeseries" "title" (index $panel 0) "datasource" $source
  "gridPos" (dict "w" 12 "h" 8 "x" (mul 12 (mod $at 2)) "y" (mul 8 (div $at 2)))
  "fieldConfig" (dict "defaults" (dict "unit" (index $panel 1)))
  "targets" (list (dict "refId" "A" "expr" (index $panel 2) "legendFormat" (index (append $panel "__auto") 3)))) }}
{{- end }}
{{- $variables := dict "list" (list
  (dict "name" "source" "type" "datasource" "query" "prometheus")
  (dict "name" "namespace" "type" "query" "datasource" $source "refresh" 2 "query" "label_values(ovn_nb_agent_service_connections_total, service_namespace)")
  (dict "name" "service" "type" "query" "datasource" $source "refresh" 2 "query" "label_values(ovn_nb_agent_service_connections_total{service_namespace=\"$namespace\"}, service_name)")) }}
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name }}-dashboard, namespace: {{ .Release.Namespace }}, labels: {{ toJson .Values.dashboard.labels }}}
data:
  ovn-nb-agent.json: {{ dict "uid" "ovn-nb-agent" "title" "ovn-nb-agent" "schemaVersion" 39 "templating" $variables "panels" $panels | toJson | quote }}
{{- end }}
