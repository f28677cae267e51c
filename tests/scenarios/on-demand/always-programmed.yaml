# These Services are never cold.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: Each has a reason
    apply:
      - kind: Service
        metadata: {name: asked, annotations: {ovn-nb-agent/always-programmed: "true"}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: typo, annotations: {ovn-nb-agent/always-programmed: "yes please"}}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: kubernetes}
        spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: dns}
        spec: {clusterIP: 10.96.0.12, ports: [{port: 53, protocol: UDP}]}
      - kind: Service
        metadata: {name: sctp}
        spec: {clusterIP: 10.96.0.13, ports: [{port: 80, protocol: SCTP}]}
      - kind: Service
        metadata: {name: udp}
        spec: {clusterIP: 10.96.0.14, ports: [{port: 80, protocol: UDP, nodePort: 30080}], type: NodePort}
    explain: [default/asked, default/udp]
  - name: No round evicts them
    evict: []
