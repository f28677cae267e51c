{{- /*
The cluster role installs and upgrades the CRDs, since only it can tell them from ovn-kubernetes' and
Antrea's under every tool. This hook makes those that are missing, so that they exist when helm install ends.
*/}}
{{- if and (include "seesCluster" .) (include "config" . | fromYaml).installCrds }}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- if not (lookup $crd.apiVersion $crd.kind "" $crd.metadata.name) }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/hook" "pre-install") }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
