# A slice's weight is that of each of its endpoints, and 100 if it has none.
steps:
  - name: One endpoint has a third of the weight of the other
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}, annotations: {service.cilium.io/weight: "300"}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
      - kind: EndpointSlice
        metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
    explain: [default/web]
  - name: An invalid weight leaves the last valid one, even after a restart
    restart: true
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1, annotations: {service.cilium.io/weight: lots}}
  - name: A weight of 0 takes no new connections, and the agent's spelling wins
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1, annotations: {ovn-nb-agent/weight: "0"}}
    explain: [default/web]
  - name: Not even when no other endpoint is left
    delete: [EndpointSlice web-2]
  - name: Without the annotations the record goes
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1, annotations: {service.cilium.io/weight: null, ovn-nb-agent/weight: null}}
