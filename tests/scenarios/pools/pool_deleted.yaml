# Holders keep their addresses without their pool. An address belongs to whichever pool has it now.
settings: {services: labelled}
steps:
  - name: A Service has an address
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
  - name: The pool is deleted
    delete: ["ExternalIPPool lan"]
  - name: It comes back under another name
    apply:
      - kind: ExternalIPPool
        metadata: {name: renamed}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
