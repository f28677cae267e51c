# A Service has rows from its first packet until a whole round has passed without a connection.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: A new Service is cold
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.2.3], nodeName: n2}]
    explain: [default/web]
  - name: An endpoint changes, which costs NB nothing
    apply:
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.2.4], nodeName: n2}]
  - name: A packet warms it
    miss: [10.96.0.10]
    explain: [default/web]
  - name: An open connection keeps it warm
    evict: [10.96.0.10]
  - name: Without one it becomes idle
    evict: []
    explain: [default/web]
  - name: A packet warms it again
    miss: [10.96.0.10]
  - name: It becomes idle again
    evict: []
  - name: A round later it is cold
    evict: []
  - name: A connection that no row began warms it
    evict: [10.96.0.10]
