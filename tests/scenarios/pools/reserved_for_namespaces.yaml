# A pool can be kept for some namespaces.
settings: {services: labelled}
steps:
  - name: A Service of each namespace asks
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan, annotations: {ovn-nb-agent/namespaces: shop}}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata:
          namespace: shop
          name: web
          annotations: {service.antrea.io/external-ip-pool: lan}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 80}]}
