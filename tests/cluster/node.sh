#!/usr/bin/env bash
# Usage, as root, with the variables of `.ci/components.sh start`: node.sh CACHE COMMAND...
#
# Runs a command beside a throwaway cluster whose one node is real: a kubelet, containerd, runc and the bridge
# plugin, in QEMU without KVM. A kubelet rewrites its kernel's settings and firewall, so it never runs on this machine.
# All of it is in a network namespace with no route out.
#
# The node has no plugin that enforces NetworkPolicy. With FIREWALL=1, two rules drop all that pods send, as one would.
# GVISOR may name a folder with runsc and containerd-shim-runsc-v1, for the RuntimeClass `gvisor`.
set -euo pipefail
cache=$1 here=$(dirname "$(realpath "$0")")
root=$cache/node-root host=192.0.2.1 node=192.0.2.2 registry=${FUMEHOOD_TEST_IMAGE%%/*}

if [ -z "${work:-}" ]; then
    mirror=$(grep -hsE '^(URIs:|deb) ' /etc/apt/sources.list.d/debian.sources /etc/apt/sources.list | awk 'NR == 1 { print $2 }') || true
    [ -d "$root" ] || mmdebstrap --quiet --variant=minbase bookworm "$root" "$mirror" \
        --include=containerd,containernetworking-plugins,iproute2,iptables,kmod,linux-image-cloud-amd64,procps,runc
    docker=(/usr/bin/docker --host "unix://$FUMEHOOD_TEST_DOCKER")
    tar -cC /bin busybox | "${docker[@]}" import --change 'ENTRYPOINT ["/busybox", "sleep", "1000d"]' - "$registry/pause:test" >/dev/null
    "${docker[@]}" push --quiet "$registry/pause:test" >/dev/null
    work=$(mktemp -d -p "$cache") exec unshare --net "$0" "$@"
fi
trap 'jobs -p | xargs -r kill; exec 3>&-; wait; rm -rf "$work"' EXIT
ip link set lo up
ip tuntap add tap0 mode tap && ip address add "$host/24" dev tap0 && ip link set tap0 up

# The same images under the same name, here too.
sed "s/addr: .*}/addr: \":${registry##*:}\" }/" "$cache/run/registry.yml" >"$work/registry.yml"
docker-registry serve "$work/registry.yml" >/dev/null 2>&1 &
mkfifo "$work/to" "$work/from"
"$here/control-plane.sh" "$FUMEHOOD_TEST_KUBERNETES" "$work/plane" "$host" 6443 2379 2380 <"$work/to" >"$work/from" &
exec 3>"$work/to"
read -r <"$work/from"
export KUBECONFIG=$work/plane/admin.yaml FUMEHOOD_TEST_KUBECONFIG=$work/plane/admin.yaml
kubectl=("$FUMEHOOD_TEST_KUBERNETES/kubectl" --cache-dir=)

cp -al "$root" "$work/root"
cp "$FUMEHOOD_TEST_KUBERNETES/kubelet" ${GVISOR:+"$GVISOR"/*} "$work/root/usr/local/bin"
install -d "$work/root/node/cni"
"${kubectl[@]}" config view --flatten >"$work/root/node/kubeconfig"
cat >"$work/root/node/containerd.toml" <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$registry/pause:test"
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/node/cni" }
registry.mirrors."$registry".endpoint = ["http://$host:${registry##*:}"]
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runsc.runtime_type = "io.containerd.runsc.v1"
END
cat >"$work/root/node/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "isGateway": true, "ipMasq": true,
  "ipam": {"type": "host-local", "subnet": "203.0.113.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >"$work/root/node/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
podPidsLimit: 2048
END
cat >"$work/root/node/init" <<END
#!/bin/sh
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
mount -t cgroup2 cgroups /sys/fs/cgroup && mount --make-rshared / && hostname node
mkdir -p /dev/shm /volumes && cd /volumes && seq 100 | xargs mkdir && cd /
modprobe -a overlay virtio_net
ip link set lo up && ip link set eth0 up && ip address add $node/24 dev eth0 && ip route add default via $host
iptables -t nat -A PREROUTING -d 198.51.100.1 -p tcp -j DNAT --to-destination $host:6443
[ -z "${FIREWALL:-}" ] || { iptables -A INPUT -i pods -j DROP && iptables -A FORWARD -i pods -j DROP; }
echo 127.0.0.1 localhost node >/etc/hosts
containerd --config /node/containerd.toml --log-level warn &
until ctr version >/dev/null 2>&1; do sleep 1; done
kubelet --config /node/kubelet.yaml --kubeconfig /node/kubeconfig --node-ip $node
END
chmod +x "$work/root/node/init"
mke2fs -q -t ext4 -d "$work/root" "$work/disk" 60G >/dev/null
qemu-system-x86_64 -accel tcg,thread=multi -cpu max -smp 2 -m 6G -nodefaults -display none -no-reboot -serial "file:$cache/node.log" \
    -kernel "$root"/boot/vmlinuz-* -initrd "$root"/boot/initrd.img-* -append 'root=/dev/vda rw console=ttyS0 init=/node/init net.ifnames=0 mitigations=off quiet' \
    -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" -nic tap,ifname=tap0,script=no,downscript=no,model=virtio-net-pci 3>&- &

{
    echo '{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "gvisor"}, "handler": "runsc"}'
    for number in $(seq 100); do
        cat <<END
{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "volume-$number"}, "spec": {
  "capacity": {"storage": "100Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/volumes/$number"},
  "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]}}}}
END
    done
} | "${kubectl[@]}" create --validate=false --filename=- >/dev/null
"${kubectl[@]}" wait --for=create --timeout=300s node/node >/dev/null
"${kubectl[@]}" wait --for=condition=Ready --timeout=300s node/node >/dev/null
"${kubectl[@]}" taint node node node.kubernetes.io/not-ready- >/dev/null
"${kubectl[@]}" get nodes --output=wide
"${@:2}" 3>&-
