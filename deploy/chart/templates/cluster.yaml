apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }}-cluster, namespace: {{ .Release.Namespace }}}
spec:
  replicas: {{ .Values.cluster.replicas }}
  # Replicas use the host's ports, so a new one cannot start beside an old one.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: ovn-nb-agent, app.kubernetes.io/component: cluster}
  template:
    metadata: {labels: *labels, annotations: {{ include "configChecksum" . }}}
    spec:
      serviceAccountName: {{ .Release.Name }}-cluster
      priorityClassName: system-cluster-critical
      # Its probes must not depend on the egress policies that it steers.
      hostNetwork: true
      nodeSelector: {{ toJson .Values.cluster.nodeSelector }}
      tolerations: {{ include "clusterTolerations" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: agent
          {{- include "image" . | nindent 10 }}
          args:
            - run
            - --role=cluster
            - --listen={{ .Values.cluster.port }}
            {{- include "sharedArgs" . | nindent 12 }}
            {{- include "keyArg" . | nindent 12 }}
            {{- include "extraArgs" .Values.cluster.extraArgs | nindent 12 }}
          env:
            {{- include "configEnv" . | nindent 12 }}
            {{- include "apiServerEnv" . | nindent 12 }}
          {{- include "health" .Values.cluster.port | nindent 10 }}
          resources: {{ toJson .Values.cluster.resources }}
          securityContext: {{ include "unprivileged" . }}
          volumeMounts:
            {{- include "configMount" . | nindent 12 }}
            {{- include "keyMount" . | nindent 12 }}
      volumes:
        {{- include "configVolume" . | nindent 8 }}
        {{- include "keyVolume" . | nindent 8 }}
{{- if gt (int .Values.cluster.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ .Release.Name }}-cluster, namespace: {{ .Release.Namespace }}}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: ovn-nb-agent, app.kubernetes.io/component: cluster}
{{- end }}
