# Only a Service's own change takes its address away.
settings: {services: labelled}
steps:
  - name: Two Services have addresses
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: mail, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 80}]}
  - name: One stops asking
    apply:
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: null}}
  - name: The other changes its type
    apply:
      - kind: Service
        metadata: {name: mail}
        spec: {type: ClusterIP}
