# Services with the same sharing key get the same address.
settings: {services: labelled, metallb: true}
steps:
  - name: Two of three have the key
    apply:
      - kind: IPAddressPool
        metadata: {namespace: metallb-system, name: lan}
        spec: {addresses: [172.18.1.1-172.18.1.9]}
      - kind: L2Advertisement
        metadata: {namespace: metallb-system, name: all}
        spec: {}
      - kind: Service
        metadata: {name: web, annotations: {metallb.io/allow-shared-ip: k}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: mail, annotations: {metallb.io/allow-shared-ip: k}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 25}]}
      - kind: Service
        metadata: {name: dns}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.12, ports: [{port: 53}]}
