# A Local Service is advertised only from the nodes that have an endpoint.
settings: {services: labelled, metallb: true}
steps:
  - name: A peer and an advertisement exist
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
  - name: A Service has a pod on n1
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          externalTrafficPolicy: Local
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [default/web]
  - name: The peer is deleted
    delete: ["BGPPeer metallb-system/router"]
