#!/usr/bin/env bash
# Usage, as root: as-user.sh USER COMMAND...
#
# Runs a command as that user, who may be root. On cgroup v1 the user is lent cgroups beneath this process's
# own, so that limits can be tested; their caps on memory and processes also bound the whole run. On v2,
# systemd delegates cgroups to the user's session.
set -euo pipefail
user=$1
shift

lent=()
trap 'for cgroup in "${lent[@]}"; do rmdir "$cgroup" || true; done' EXIT
for controller in cpu memory pids; do
    own=$(awk -F: -v wanted="$controller" '$2 ~ "(^|,)" wanted "(,|$)" { print $3 }' /proc/self/cgroup)
    [ -n "$own" ] || continue
    cgroup=/sys/fs/cgroup/$controller$own/fumehood-ci-$$
    mkdir "$cgroup"
    lent+=("$cgroup")
    chown "$user" "$cgroup"
    case $controller in
        memory) echo 8G >"$cgroup/memory.limit_in_bytes" ;;
        pids) echo 4096 >"$cgroup/pids.max" ;;
    esac
done
[ ${#lent[@]} -gt 0 ] || loginctl enable-linger "$user"

(
    for cgroup in "${lent[@]}"; do echo "$BASHPID" >"$cgroup/cgroup.procs"; done
    [ "$user" != root ] || exec "$@"
    cd /
    PATH=/usr/local/bin:/usr/bin:/bin exec setpriv --reuid "$user" --regid "$user" --init-groups "$@"
)
