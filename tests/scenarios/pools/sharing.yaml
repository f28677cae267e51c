# Sharers ask for the same address and all allow it. The address counts once, and is freed with its last
# holder.
settings: {services: labelled}
steps:
  - name: Two Services share
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata:
          name: web
          annotations:
            service.antrea.io/external-ip-pool: lan
            service.antrea.io/allow-shared-load-balancer-ip: "true"
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          loadBalancerIP: 172.18.1.5
      - kind: Service
        metadata:
          name: mail
          annotations:
            service.antrea.io/external-ip-pool: lan
            service.antrea.io/allow-shared-load-balancer-ip: "true"
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.11
          ports: [{port: 25}]
          loadBalancerIP: 172.18.1.5
  - name: A third does not allow sharing
    apply:
      - kind: Service
        metadata: {name: dns, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.12
          ports: [{port: 53}]
          loadBalancerIP: 172.18.1.5
  - name: Removing the annotation evicts nobody
    apply:
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/allow-shared-load-balancer-ip: null}}
  - name: One holder goes
    delete: ["Service mail"]
  - name: The last holder goes
    delete: ["Service web"]
