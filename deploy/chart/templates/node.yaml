apiVersion: apps/v1
kind: DaemonSet
metadata: {name: {{ .Release.Name }}-node, namespace: {{ .Release.Namespace }}}
spec:
  selector:
    matchLabels: &labels {app.kubernetes.io/name: ovn-nb-agent, app.kubernetes.io/component: node}
  template:
    metadata: {labels: *labels, annotations: {{ include "configChecksum" . }}}
    spec:
      serviceAccountName: {{ .Release.Name }}-node
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (.Values.node.nodeSelector | default dict) | toJson }}
      {{- with .Values.node.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      tolerations: {{ .Values.node.tolerations | default (list (dict "operator" "Exists")) | toJson }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: helper
          {{- include "image" . | nindent 10 }}
          args:
            - node
            - --listen={{ .Values.node.port }}
            {{- include "sharedArgs" . | nindent 12 }}
            {{- include "keyArg" . | nindent 12 }}
            - {{ printf "--nb=%s" .Values.node.nb | quote }}
            - --only-with-interconnect
            {{- include "extraArgs" .Values.node.extraArgs | nindent 12 }}
          env:
            - {name: OVN_NB_AGENT_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- include "configEnv" . | nindent 12 }}
            {{- include "apiServerEnv" . | nindent 12 }}
          {{- include "health" .Values.node.port | nindent 10 }}
          resources: {{ toJson .Values.node.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW, DAC_OVERRIDE]}
          volumeMounts:
            - {name: ovs, mountPath: /var/run/openvswitch}
            {{- if .Values.node.nbSocketFolder }}
            - {name: nb, mountPath: /var/run/ovn}
            {{- end }}
            - {name: state, mountPath: /var/lib/ovn-nb-agent}
            {{- include "configMount" . | nindent 12 }}
            {{- include "keyMount" . | nindent 12 }}
      volumes:
        - {name: ovs, hostPath: {path: {{ quote .Values.node.socketFolder }}}}
        {{- with .Values.node.nbSocketFolder }}
        - {name: nb, hostPath: {path: {{ quote . }}}}
        {{- end }}
        - {name: state, hostPath: {path: {{ quote .Values.node.stateDir }}, type: DirectoryOrCreate}}
        {{- include "configVolume" . | nindent 8 }}
        {{- include "keyVolume" . | nindent 8 }}
