# A Service with an endpoint on the node has its rows there, for the pod that reaches itself.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: Its pod is on n2
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.2.3], nodeName: n2}]
  - name: The pod moves to n1
    apply:
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.1.3], nodeName: n1}]
    explain: [default/web]
  - name: No round evicts it
    evict: []
  - name: A slice that names no node counts by its address
    apply:
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.1.4]}]
    evict: []
  - name: The pod moves away
    apply:
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.2.3], nodeName: n2}]
  - name: The next round makes it idle
    evict: []
