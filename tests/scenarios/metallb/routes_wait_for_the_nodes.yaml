# A route moves only when the nodes have their rules for passing. Other Services' routes and a failover do not wait.
settings: {services: labelled, metallb: true}
cluster: {nodes: 3}
steps:
  - name: A Service is advertised from every node
    apply:
      - kind: IPAddressPool
        metadata: {namespace: metallb-system, name: lan}
        spec: {addresses: [172.18.1.1-172.18.1.9]}
      - kind: BGPPeer
        metadata: {namespace: metallb-system, name: router}
        spec: {myASN: 64512, peerASN: 64500, peerAddress: 172.18.0.254}
      - kind: BGPAdvertisement
        metadata: {namespace: metallb-system, name: all}
        spec: {}
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.2.3], nodeName: n2}]
  - name: n1 is drained, and the nodes are slow
    slowNodes: true
    apply:
      - kind: Node
        metadata: {name: n1, labels: {ovn-nb-agent/drained: ""}}
        spec: {unschedulable: true}
  - name: Another Service gets its route meanwhile
    slowNodes: true
    apply:
      - kind: Service
        metadata: {name: mail}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 25}], externalTrafficPolicy: Local}
      - kind: EndpointSlice
        metadata: {name: mail-1, labels: {kubernetes.io/service-name: mail}}
        addressType: IPv4
        ports: [{port: 25}]
        endpoints: [{addresses: [10.244.2.4], nodeName: n2}]
  - name: The nodes confirm
  - name: n1 is uncordoned, and the nodes are slow
    slowNodes: true
    apply:
      - {kind: Node, metadata: {name: n1}, spec: {unschedulable: false}}
  - name: n3 dies meanwhile
    slowNodes: true
    dead: [n3]
