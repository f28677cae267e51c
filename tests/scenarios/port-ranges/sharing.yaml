# A Service claims the ports of its ranges against those who would share its pool address.
steps:
  - name: A Service with a range has the address
    apply:
      - kind: ExternalIPPool
        metadata: {name: p}
        spec: {ipRanges: [{start: 172.18.0.100, end: 172.18.0.101}], nodeSelector: {}}
      - kind: Service
        metadata: {name: sip, annotations: {service.antrea.io/external-ip-pool: p, service.antrea.io/allow-shared-load-balancer-ip: "true", ovn-nb-agent/ports: tcp/5000-6000}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], type: LoadBalancer, loadBalancerIP: 172.18.0.100}
  - name: A newcomer with a port in the range may not share
    apply:
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: p, service.antrea.io/allow-shared-load-balancer-ip: "true"}}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 5060}], type: LoadBalancer, loadBalancerIP: 172.18.0.100}
  - name: With another port it may
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 443}]}
  - name: A port that it adds later is refused
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.11, ports: [{name: a, port: 443}, {name: b, port: 5060}]}
  - name: A second Service with ranges may not share
    apply:
      - kind: Service
        metadata: {name: rtp, annotations: {service.antrea.io/external-ip-pool: p, service.antrea.io/allow-shared-load-balancer-ip: "true", ovn-nb-agent/ports: udp/7000-8000}}
        spec: {clusterIP: 10.96.0.12, ports: [{port: 81}], type: LoadBalancer, loadBalancerIP: 172.18.0.100}
