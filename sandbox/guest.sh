#!/usr/bin/env bash
# A node on the kernel datapath is a QEMU guest, whose root is its container's.
#   guest.sh boot              in the container: runs the guest
#   guest.sh enter COMMAND...  in the container: runs a command in the guest
#   guest.sh                   the guest's first process
set -euo pipefail

boot() {
  local link links=() index=0
  for link in wire via; do
    ip tuntap add "tap-$link" mode tap
    ip link add "to-$link" up type bridge mcast_snooping 0 ageing_time 0
    sysctl -qw "net.ipv6.conf."{"$link","tap-$link","to-$link"}".disable_ipv6=1"
    ip link set "$link" master "to-$link"
    ip link set "tap-$link" master "to-$link" up
    links+=(-netdev "tap,id=$link,ifname=tap-$link,script=no,downscript=no")
    links+=(-device "virtio-net-pci,netdev=$link,romfile=,mac=02:00:00:00:0$((++index)):1$NODE")
  done
  export -p >/etc/guest.env
  passwd -qd root
  dropbearkey -t ed25519 -f /etc/guest.key >/dev/null
  exec qemu-system-x86_64 -accel tcg -cpu Nehalem -m 3G -nodefaults -display none -serial stdio -no-reboot \
    -kernel /vmlinuz -initrd /initrd.img -virtfs local,path=/,mount_tag=root,security_model=none,multidevs=remap \
    -append "console=ttyS0 quiet panic=-1 mitigations=off net.ifnames=0 init=/sandbox/guest.sh rw \
      root=root rootfstype=9p rootflags=trans=virtio,msize=512000,cache=loose" \
    -virtfs local,path=/shared,mount_tag=shared,security_model=none -device virtio-rng-pci \
    -netdev "user,id=api,ipv6=off,net=198.18.1$NODE.0/24,hostfwd=tcp:127.0.0.1:22-:22" -device virtio-net-pci,netdev=api,romfile= \
    "${links[@]}"
}

enter() {
  exec ssh -q -o StrictHostKeyChecking=no -o ControlMaster=auto -o ControlPath=/run/guest.ssh -o ControlPersist=yes \
    127.0.0.1 ". /etc/guest.env; exec ${*@Q}"
}

init() {
  # shellcheck source=/dev/null
  source /etc/guest.env
  mount -t tmpfs tmpfs /tmp
  mount -t tmpfs tmpfs /var/log
  # Others write here, so it may not be cached.
  mount -t 9p -o trans=virtio shared /shared
  modprobe -a virtio_rng openvswitch vport-geneve veth nf_tables nf_conntrack_netlink sctp vrf
  # SCTP would not use the masquerade addresses, which are link-local.
  sysctl -qw net.ipv6.conf.default.accept_dad=0 net.sctp.addr_scope_policy=0
  ip -batch - <<END
link set lo up
link set eth0 up
address add 198.18.1$NODE.15/24 dev eth0
route add 198.18.0.0/24 via 198.18.1$NODE.2
link set eth1 name wire
link set eth2 name via
END
  dropbear -B -r /etc/guest.key -p "198.18.1$NODE.15:22"
  /sandbox/start.sh start_node &
  wait
}

"${@:-init}"
