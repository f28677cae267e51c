ARG BASE_IMAGE=debian:13-slim
FROM $BASE_IMAGE AS sandbox
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ovn-central ovn-host openvswitch-switch etcd-server nftables iptables conntrack iproute2 ethtool curl openssl procps tcpdump \
        frr frr-pythontools \
    && rm -rf /var/lib/apt/lists/*
# Debian 12's nft 1.0.6 stands for a host's own, which must be able to list the node agent's tables.
RUN cp -r /etc/apt /tmp/apt && find /tmp/apt -path '*sources*' -type f -exec sed -i s/trixie/bookworm/ {} + \
    && cd /tmp && apt-get -o Dir::Etc=/tmp/apt update \
    && apt-get -o Dir::Etc=/tmp/apt download nftables/bookworm libnftables1/bookworm libnftnl11/bookworm \
    && for package in *.deb; do dpkg-deb -x "$package" /opt/old-nft; done \
    && printf '#!/bin/sh\nLD_LIBRARY_PATH=$(echo /opt/old-nft/usr/lib/*-gnu) exec /opt/old-nft/usr/sbin/nft "$@"\n' >/usr/local/bin/old-nft \
    && chmod +x /usr/local/bin/old-nft && rm -rf /tmp/* /var/lib/apt/lists/*
ENV PATH=/opt/bin:$PATH

# For the kernel datapath, each node is a QEMU guest whose root is its container's.
FROM sandbox AS guest
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends qemu-system-x86 dropbear-bin openssh-client initramfs-tools containerd \
    && echo MODULES=list >/etc/initramfs-tools/conf.d/guest \
    && printf '%s\n' virtio_pci virtio_net 9pnet_virtio 9p >>/etc/initramfs-tools/modules \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends linux-image-amd64 \
    && rm -rf /var/lib/apt/lists/*
# containerd needs the loopback plugin for a pod with its own network.
RUN apt-get update && apt-get install -y --no-install-recommends containernetworking-plugins && rm -rf /var/lib/apt/lists/*
