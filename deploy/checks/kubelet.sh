# shellcheck shell=bash
# Runs a pod as a kubelet would, as far as these manifests need: volumes, variables, commands and probes.

# shellcheck source=deploy/checks/control-plane.sh
source deploy/checks/control-plane.sh

declare -A specs addresses
variables=() words=()

is_scheduled() {
  [[ -n $(kubectl get pod "$1" --output 'jsonpath={.spec.nodeName}') ]]
}

# make_volume POD VOLUME: or refreshes it. Prints its directory.
make_volume() {
  local volume directory name key version
  volume=$(jq --arg name "$2" '.spec.volumes[] | select(.name == $name)' <<<"${specs[$1]}")
  directory=$work/volumes/$(jq -r .metadata.uid <<<"${specs[$1]}")-$2
  if name=$(jq -er .persistentVolumeClaim.claimName <<<"$volume"); then
    directory=$work/volumes/$(kubectl get pvc "$name" --output 'jsonpath={.spec.volumeName}')
  fi
  install -d --mode 2775 --group "$(jq .spec.securityContext.fsGroup <<<"${specs[$1]}")" "$directory"
  if name=$(jq -er .secret.secretName <<<"$volume"); then
    version=..$RANDOM$RANDOM
    mkdir "$directory/$version"
    while read -r key name; do
      base64 --decode <<<"$name" >"$directory/$version/$key"
      chmod "$(printf %o "$(jq .secret.defaultMode <<<"$volume")")" "$directory/$version/$key"
      [[ -L $directory/$key ]] || ln -s "..data/$key" "$directory/$key"
    done < <(kubectl get secret "$name" --output json | jq -r '.data | to_entries[] | "\(.key) \(.value)"')
    ln -s "$version" "$directory/..next"
    mv --no-target-directory "$directory/..next" "$directory/..data"
  elif name=$(jq -er '.projected.sources[0].serviceAccountToken.path' <<<"$volume"); then
    kubectl create token "$(jq -r .spec.serviceAccountName <<<"${specs[$1]}")" >"$directory/$name"
    cp "$work/certs/apiserver.crt" "$directory/ca.crt"
  fi
  echo "$directory"
}

# load POD PATH: sets variables and words for the container at that path in the pod.
load() {
  local resolved
  resolved=$(jq --arg ip "${addresses[$1]}" --arg api "$gateway" --slurpfile sources "$work/sources" '
    . as $pod | '"$2"' as $container
    | def source($kind): .name as $name | $sources[0].items[] | select(.kind == $kind and .metadata.name == $name).data;
      def field:
        if . == "status.podIP" then $ip
        elif IN("spec.nodeName", "metadata.name", "metadata.namespace") then split(".") as $at | $pod | getpath($at)
        elif startswith("metadata.labels[") then $pod.metadata.labels[.[17:-2]] // ""
        else error("unknown field \(.)") end;
    ([
      {KUBERNETES_SERVICE_HOST: $api, KUBERNETES_SERVICE_PORT: "6443"},
      ($container.envFrom[]?
        | (.configMapRef | source("ConfigMap")), (.secretRef | source("Secret") | map_values(@base64d))),
      ($container.env[]? | {(.name): (.value // (.valueFrom.fieldRef.fieldPath | field))})
    ] | add) as $variables
    | $container
    | {$variables, command, args: (.args // [] | map(gsub("\\$\\((?<name>\\w+)\\)"; $variables[.name])))}
  ' <<<"${specs[$1]}")
  to_array variables '.variables | to_entries[] | "\(.key)=\(.value)"' "$resolved"
  to_array words '.[]' "$(command_of "$(jq .command <<<"$resolved")" "$(jq .args <<<"$resolved")")"
}

# mount_volumes POD PATH: in place of the last container's.
mount_volumes() {
  local name target mode root
  root=$(root_of "$1@${addresses[$1]}")
  while read -r target; do
    ! mountpoint -q "$root$target" || umount "$root$target"
  done < <(jq -r '.spec.initContainers[]?.volumeMounts[]?.mountPath' <<<"${specs[$1]}")
  while read -r name target mode; do
    attach "$1@${addresses[$1]}" "$(make_volume "$1" "$name")" "$target" "$mode"
  done < <(jq -r "$2"'.volumeMounts[]? | "\(.name) \(.mountPath) \(if .readOnly then "ro" else "rw" end)"' \
    <<<"${specs[$1]}")
}

# start_pod POD ADDRESS
start_pod() {
  await "$1 is scheduled" is_scheduled "$1"
  specs[$1]=$(kubectl get pod "$1" --output json) addresses[$1]=$2
  kubectl get configmaps,secrets --output json >"$work/sources"
  new_container "$1@$2" "$2" "$(jq -r '.spec.securityContext | "\(.runAsUser):\(.runAsGroup)"' <<<"${specs[$1]}")"
  jq -r --arg ip "$2" '"\($ip) \(.spec.hostname).\(.spec.subdomain).\(.metadata.namespace).svc"' \
    <<<"${specs[$1]}" >>"$work/hosts"
  if jq -e .spec.initContainers <<<"${specs[$1]}" >/dev/null; then
    mount_volumes "$1" '.spec.initContainers[0]'
    load "$1" '.spec.initContainers[0]'
    inside "$1@$2" "${variables[@]}" "${words[@]}" >>"$work/logs/$1@$2" 2>&1
  fi
  mount_volumes "$1" '.spec.containers[0]'
  load "$1" '.spec.containers[0]'
  launch "$1@$2" "${variables[@]}" "$SMALL_JOURNAL" "${words[@]}"
}

# await_pod POD: until it passes each probe. Then tells the API server.
await_pod() {
  local probe url
  for probe in $(jq -r '.spec.containers[0] | keys[] | select(endswith("Probe"))' <<<"${specs[$1]}"); do
    url=$(jq -r --arg probe "$probe" --arg ip "${addresses[$1]}" '.spec.containers[0] | .[$probe].httpGet as $get
      | "\($get.scheme)://\($ip):\(.ports[] | select(.name == $get.port).containerPort)\($get.path)"' <<<"${specs[$1]}")
    # A kubelet checks no certificate.
    await "$1 passes its $probe" curl --silent --fail --insecure --max-time 5 "$url"
  done
  kubectl patch pod "$1" --subresource status \
    --patch '{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}' >/dev/null
}

# stop_pod POD: and removes it, so that the controller makes the next.
stop_pod() {
  terminate "$1@${addresses[$1]}"
  kubectl delete pod "$1" --force --wait=false >/dev/null 2>&1
}

# in_pod POD COMMAND...: as `kubectl exec`.
in_pod() {
  load "$1" '.spec.containers[0]'
  inside "$1@${addresses[$1]}" "${variables[@]}" "${@:2}"
}
