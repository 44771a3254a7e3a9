#!/usr/bin/env bash
# Usage: control-plane.sh PROGRAMS FOLDER ADDRESS PORT ETCD_PORT PEER_PORT
#
# A real etcd, API server, scheduler and controller manager, with no node. It prints a line once
# FOLDER/admin.yaml works, and ends them all and removes FOLDER when its stdin closes. A line on stdin kills the API
# server, and the next starts it again; each is answered by a line. FOLDER/audit.log has every call of a service
# account's. API_FLAGS may hold one more flag for the API server.
set -euo pipefail
PATH=$1:$PATH
folder=$2 address=$3 port=$4 etcd=http://127.0.0.1:$5 peer=http://127.0.0.1:$6
mkdir "$folder" && cd "$folder"
export KUBECONFIG=$folder/admin.yaml HOME=$folder
trap '{ jobs -p | xargs -r kill -KILL; wait; } 2>/dev/null; rm -rf "$folder"' EXIT

token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv
openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
cat >admin.yaml <<END
apiVersion: v1
kind: Config
current-context: test
clusters: [{ name: test, cluster: { server: "https://$address:$port", certificate-authority: "$folder/apiserver.crt" } }]
users: [{ name: test, user: { token: "$token" } }]
contexts: [{ name: test, context: { cluster: test, user: test } }]
END
cat >audit.yaml <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules: [{ level: Metadata, userGroups: ["system:serviceaccounts"] }]
END

start_api_server() {
    kube-apiserver --etcd-servers="$etcd" --bind-address="$address" --advertise-address="$address" --secure-port="$port" \
        --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC --endpoint-reconciler-type=none \
        --service-account-issuer=https://example.com --service-account-key-file=accounts.key \
        --service-account-signing-key-file=accounts.key --service-cluster-ip-range=198.51.100.0/24 \
        --kubelet-preferred-address-types=InternalIP --audit-policy-file=audit.yaml --audit-log-path=audit.log \
        ${API_FLAGS:+"$API_FLAGS"} >>apiserver.log 2>&1 </dev/null &
    api_server=$!
    until kubectl get --raw /readyz >/dev/null 2>&1 </dev/null; do
        kill -0 "$api_server" 2>/dev/null || { tail -n 5 apiserver.log >&2 && exit 1; }
        sleep 0.3
    done
}

etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls "$etcd" --advertise-client-urls "$etcd" \
    --listen-peer-urls "$peer" >etcd.log 2>&1 </dev/null &
start_api_server
common=(--kubeconfig=admin.yaml --leader-elect=false --secure-port=0 --kube-api-qps=500 --kube-api-burst=500)
kube-scheduler "${common[@]}" >scheduler.log 2>&1 </dev/null &
kube-controller-manager "${common[@]}" --root-ca-file=apiserver.crt \
    --controllers=garbagecollector,resourcequota,serviceaccount,persistentvolume-binder,pvc-protection,root-ca-cert-publisher \
    >controllers.log 2>&1 </dev/null &

while echo ready && read -r; do
    kill -KILL "$api_server"
    wait "$api_server" 2>/dev/null || true
    echo stopped
    read -r
    start_api_server
done
