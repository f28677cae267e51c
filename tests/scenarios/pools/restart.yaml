# A new leader restores the holders before it assigns anything, even to Services that it serves first: an
# older one, and one that asks for a particular address.
settings: {services: labelled}
steps:
  - name: The younger Service has the lowest address
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: api}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
  - name: While the leader restarts, the older one asks for any address, and a third for the held one
    restart: true
    apply:
      - kind: Service
        metadata: {name: api, annotations: {service.antrea.io/external-ip-pool: lan}}
      - kind: Service
        metadata: {name: dns, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.12, ports: [{port: 53}], loadBalancerIP: 172.18.1.1}
