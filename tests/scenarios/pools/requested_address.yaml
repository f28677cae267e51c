# A Service can ask for one address. It keeps what it has while its request cannot be met.
settings: {services: labelled}
steps:
  - name: It asks for the fifth
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          loadBalancerIP: 172.18.1.5
  - name: It asks for one outside the pool
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {loadBalancerIP: 172.18.2.1}
  - name: It asks for the sixth
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {loadBalancerIP: 172.18.1.6}
