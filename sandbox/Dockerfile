ARG BASE_IMAGE=debian:13-slim
FROM $BASE_IMAGE
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ovn-central ovn-host openvswitch-switch etcd-server nftables conntrack iproute2 ethtool curl openssl procps tcpdump \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/bin:$PATH
