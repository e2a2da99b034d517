#!/usr/bin/env bash
# Throwaway Kubernetes API on loopback: real etcd and kube-apiserver (RBAC on) holding Node objects.
#   k8s-up.sh DIR start node01 node02   Ready, with 8 nvidia.com/gpu each; writes DIR/kubeconfig
#   k8s-up.sh DIR stop
# Contexts: admin (default), operator (the rights that docs/schedulers.md asks for), viewer (only reads
# nodes and pods).
# No kubelet, scheduler or controller runs: set a pod's nodeName and status, and a
# PodDisruptionBudget's status, yourself (kubectl patch --subresource=status).
# DIR/pids/NAME holds each daemon's pid: SIGSTOP it to fake a hung server.
set -euo pipefail
die() { echo "k8s-up: $*" >&2; exit 1; }
[[ ${2-} = start || ${2-} = stop ]] || die "usage: k8s-up.sh DIR start NODE... | DIR stop"
D=$(realpath -m "$1")
[[ $D =~ ^[A-Za-z0-9_./-]{2,}$ ]] || die "DIR must be a plain path"
export KUBECONFIG=$D/kubeconfig KUBECACHEDIR=$D/cache

# A recorded pid counts only while its command line still mentions DIR (pids get reused).
alive() { local p; for p in $(cat "$D"/pids/* 2>/dev/null); do grep -qsaF "$D/" "/proc/$p/cmdline" && echo "$p"; done; true; }
spawn() { local n=$1; shift; setsid "$@" </dev/null >"$D/$n.log" 2>&1 & echo $! >"$D/pids/$n"; }
await() { local end=$((SECONDS + $1)); shift; until "$@"; do ((SECONDS < end)) || return 1; sleep 0.2; done; }
gone() { [ -z "$(alive)" ]; }
stop() { gone || { kill -KILL $(alive) 2>/dev/null || true; await 10 gone; }; } # no state worth saving
[ "$2" != stop ] || { stop; exit; }
shift 2

for t in etcd kube-apiserver kubectl openssl python3; do command -v $t >/dev/null || die "$t is not on PATH"; done
for n; do [[ $n =~ ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$ ]] || die "bad node name: $n"; done
gone || die "already running in $D"
[ -d "$D/pids" ] || [ -z "$(ls -A "$D" 2>/dev/null)" ] || die "$D holds other files"
umask 077; rm -rf "$D"/{pids,etcd,cache}; mkdir -p "$D/pids"
trap 'echo "k8s-up: start failed, see $D/*.log" >&2; stop' EXIT
read -r api client peer < <(python3 -c 'import socket
s = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(x.getsockname()[1] for x in s))')

# One self-signed key serves TLS and signs service-account tokens.
openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=k8s-test -addext subjectAltName=IP:127.0.0.1 \
  -keyout "$D/tls.key" -out "$D/tls.crt" 2>"$D/openssl.log"
a=$(openssl rand -hex 16) o=$(openssl rand -hex 16) v=$(openssl rand -hex 16)
printf '%s\n' "$a,admin,1,system:masters" "$o,operator,2" "$v,viewer,3" >"$D/tokens.csv"
cat >"$KUBECONFIG" <<CONF
apiVersion: v1
kind: Config
current-context: admin
clusters: [{name: test, cluster: {server: "https://127.0.0.1:$api", certificate-authority: $D/tls.crt}}]
users: [{name: admin, user: {token: "$a"}}, {name: operator, user: {token: "$o"}}, {name: viewer, user: {token: "$v"}}]
contexts:
$(for u in admin operator viewer; do echo "- {name: $u, context: {cluster: test, user: $u}}"; done)
CONF

c=http://127.0.0.1:$client p=http://127.0.0.1:$peer
spawn etcd etcd --data-dir "$D/etcd" --unsafe-no-fsync --listen-client-urls "$c" --advertise-client-urls "$c" \
  --listen-peer-urls "$p" --initial-advertise-peer-urls "$p" --initial-cluster "default=$p"
# A loopback advertise address is accepted only with the endpoint reconciler off. GOGC saves CPU.
GOGC=400 spawn kube-apiserver kube-apiserver --etcd-servers="$c" --secure-port="$api" \
  --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
  --tls-cert-file="$D/tls.crt" --tls-private-key-file="$D/tls.key" --cert-dir="$D" \
  --token-auth-file="$D/tokens.csv" --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24 \
  --service-account-issuer=https://127.0.0.1 --service-account-key-file="$D/tls.key" \
  --service-account-signing-key-file="$D/tls.key" --disable-admission-plugins=ServiceAccount,TaintNodesByCondition
ask() { kubectl --request-timeout=5s get --raw "$1" >/dev/null 2>&1; }
# kubectl is dear to start, so it waits until the log says that there is someone to ask.
ready() {
  # Not `alive`, which misses a daemon that has been forked and not yet executed.
  local p; for p in $(cat "$D"/pids/*); do kill -0 "$p" 2>/dev/null || exit 1; done
  grep -qs "Serving securely" "$D/kube-apiserver.log" && ask /readyz && ask /api/v1/namespaces/default
}
await 180 ready

role() { cat <<DOC
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: test-$1}, rules: [
  {apiGroups: [""], resources: [nodes], verbs: [$2]}, {apiGroups: [""], resources: [pods], verbs: [list]}${3-}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: test-$1},
  roleRef: {kind: ClusterRole, name: test-$1}, subjects: [{kind: User, name: $1}]}
DOC
}
node() { cat <<DOC
---
{apiVersion: v1, kind: Node, metadata: {name: "$1", labels: {kubernetes.io/hostname: "$1"}}, status: {
  capacity: {cpu: "8", memory: 64Gi, pods: "110", nvidia.com/gpu: "8"},
  addresses: [{type: InternalIP, address: 127.0.0.1}, {type: Hostname, address: "$1"}],
  conditions: [{type: Ready, status: "True", reason: KubeletReady}]}}
DOC
}
{ role operator get,list,patch ', {apiGroups: [""], resources: [pods/eviction], verbs: [create]},
    {apiGroups: [resource.k8s.io], resources: [resourceslices, resourceclaims], verbs: [list]}'
  role viewer get,list; for n; do node "$n"; done; } |
  kubectl create --validate=false -f - >"$D/create.log"
trap - EXIT
echo "export KUBECONFIG=$KUBECONFIG KUBECACHEDIR=$KUBECACHEDIR"
