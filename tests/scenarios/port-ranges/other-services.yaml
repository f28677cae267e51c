# Ranges never cover a node's address or what another Service has.
steps:
  - name: Two Services on one ingress IP
    apply:
      - kind: Service
        metadata: {name: old}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], type: LoadBalancer}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 81}], type: LoadBalancer}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: A range leaves the sharer's port to it
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/ports: tcp/70-90}}
  - name: An external IP cannot take a port out of the range
    apply:
      - kind: Service
        metadata: {name: thief}
        spec: {clusterIP: 10.96.0.12, ports: [{port: 85}], externalIPs: [198.51.100.1]}
  - name: Ranges are refused at a node's address, and at another Service's
    apply:
      - kind: Service
        metadata: {name: thief, annotations: {ovn-nb-agent/ports: all}}
        spec: {clusterIP: 10.96.0.12, ports: [{port: 85}], externalIPs: [198.51.100.1, 172.18.0.1]}
