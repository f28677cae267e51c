{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
spec:
  groups:
    - name: ovn-nb-agent
      rules:
        {{- range list
          (list "NotReady" "ovn_nb_agent_ready == 0" "critical" "An agent has lost NB or has not synced.")
          (list "Absent" "absent(ovn_nb_agent_ready)" "critical" "No agent is being scraped.")
          (list "AbsentOnNode" (printf "kube_daemonset_status_number_unavailable{namespace=%q, daemonset=\"%s-node\"} > 0" .Release.Namespace .Release.Name) "critical" "A node has no ready agent.")
          (list "NoWriter" "sum(ovn_nb_agent_writer) == 0" "critical" "No agent writes to NB.")
          (list "NoLeader" "sum(ovn_nb_agent_leader) == 0" "critical" "No agent elects hosts or gives out addresses.")
          (list "StaleWatch" "time() - ovn_nb_agent_watch_renewed_timestamp_seconds{kind!=\"Pod\"} > 150" "critical" "The API server does not answer an agent's watch.")
          (list "HostRules" "rate(ovn_nb_agent_host_apply_failures_total[5m]) > 0" "critical" "A node's rules cannot be applied.")
          (list "NodeEjected" "max(ovn_nb_agent_ejected_nodes) > 0" "warning" "A node does not answer other nodes, and its endpoints get no new connections.")
          (list "Fenced" "ovn_nb_agent_fenced == 1" "critical" "A node reaches neither most nodes nor its gateway, and announces nothing.")
          (list "MessagesRefused" "rate(ovn_nb_agent_refused_messages_total[5m]) > 0" "warning" "Liveness messages are refused; compare the nodes' keys and clocks.")
          (list "HandOverWaiting" "ovn_nb_agent_waiting_hand_overs > 0" "warning" "A node holds up a hand-over or a hand-back; the Service's Events name it.")
          (list "HandBackOverdue" "ovn_nb_agent_overdue_hand_backs > 0" "warning" "ovnkube has not taken a Service back on a node, so the agent still serves it there.")
          (list "Vacancy" "ovn_nb_agent_vacancies > 0" "warning" "No node can take an egress service or an address.")
          (list "RowsRefused" "ovn_nb_agent_failing_owners > 0" "warning" "NB keeps refusing a Service's rows.")
          (list "Drift" "rate(ovn_nb_agent_drift_repairs_total[5m]) > 0.05" "warning" "Something keeps changing the agent's rows.")
          (list "Slow" "histogram_quantile(0.99, rate(ovn_nb_agent_programming_duration_seconds_bucket[5m])) > 5" "warning" "Endpoint changes take over 5 s to reach NB.")
          (list "ServiceRejects" "sum by (service_namespace, service_name, port) (rate(ovn_nb_agent_service_rejected_connections_total[5m])) / sum by (service_namespace, service_name, port) (rate(ovn_nb_agent_service_connections_total[5m])) > 0.5" "warning" "Most connections to {{ $labels.service_namespace }}/{{ $labels.service_name }} are rejected, because their node has no backend for them.")
          (list "TrafficNotCounted" "rate(ovn_nb_agent_traffic_read_failures_total[5m]) > 0" "warning" "A node's traffic counters cannot be read.")
          (list "PoolNearlyFull" "ovn_nb_agent_pool_used_addresses / ovn_nb_agent_pool_addresses > 0.9" "warning" "A pool is over 90% used.") }}
        - alert: OvnNbAgent{{ index . 0 }}
          expr: {{ index . 1 | quote }}
          for: 5m
          labels: {severity: {{ index . 2 }}}
          annotations: {summary: {{ index . 3 | quote }}}
        {{- end }}
{{- end }}
