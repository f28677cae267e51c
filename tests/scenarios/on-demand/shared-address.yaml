# A trap covers a whole address, so the Services that share one are never cold.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: A Service is alone on an external IP
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], externalIPs: [203.0.113.1]}
  - name: Another joins it
    apply:
      - kind: Service
        metadata: {name: mail}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 25}], externalIPs: [203.0.113.1]}
    explain: [default/web]
