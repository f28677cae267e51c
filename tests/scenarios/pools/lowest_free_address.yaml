# The lowest free address goes first. A CIDR leaves out its first address, and for IPv4 its last. A freed
# address goes to a Service that waits.
settings: {services: labelled}
steps:
  - name: Three Services ask of a pool of two
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{cidr: 172.18.1.0/30}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: mail, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: dns, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.12, ports: [{port: 80}]}
  - name: The first is deleted
    delete: ["Service web"]
