# shellcheck shell=bash
# What every check shares. `deploy/check` runs each as the first process of new namespaces.
set -euo pipefail
shopt -s inherit_errexit nullglob

(($$ == 1)) || { echo "run this through deploy/check" >&2 && exit 2; }
work=$1
mkdir "$work/logs"
ip link set lo up
mount -t tmpfs tmpfs /run
install -D "$2" /run/bin/btrlog
PATH=/run/bin:$PATH

show_logs() {
  local log
  for log in "$work"/logs/*; do
    echo "-- the end of ${log##*/}"
    tail -n 8 "$log" | cut -c -300
  done
}
trap '(($? == 0)) || show_logs' EXIT

fail() {
  echo "failed: $*" >&2
  exit 1
}

# expect WHAT ACTUAL EXPECTED
expect() {
  [[ $2 == "$3" ]] || fail "$1: expected '$3', but got '$2'"
  echo "ok: $1"
}

# await WHAT COMMAND...
await() {
  local deadline=$((SECONDS + 90))
  until "${@:2}" >"$work/logs/last-wait" 2>&1; do
    ((SECONDS < deadline)) || fail "gave up waiting until $1"
    sleep 0.2
  done
}

# to_array NAME FILTER JSON: the strings that the filter yields, which may hold newlines.
to_array() {
  local file=$work/array.$BASHPID
  jq --join-output "($2) + \"\\u0000\"" <<<"$3" >"$file"
  mapfile -d '' "$1" <"$file"
}

# Formatting and recovering journals of full size would take most of the time.
export SMALL_JOURNAL=BTRLOG_JOURNAL_SIZE=128MiB

# What a client needs for the server below.
export STORE_VARIABLES="AWS_ACCESS_KEY_ID=testkey
AWS_SECRET_ACCESS_KEY=testsecret123
AWS_ENDPOINT_URL=http://127.0.0.1:9000"

# start_minio BUCKET
start_minio() {
  MINIO_ROOT_USER=testkey MINIO_ROOT_PASSWORD=testsecret123 MINIO_UPDATE=off MINIO_BROWSER=off \
    minio server "$work/minio" >>"$work/logs/minio" 2>&1 &
  await "the bucket is made" curl --silent --fail --request PUT --aws-sigv4 aws:amz:us-east-1:s3 \
    --user testkey:testsecret123 --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "http://127.0.0.1:9000/$1"
}

# start_writer COMMAND...: an `append --acks` that stays open, so that its records stay on the nodes.
start_writer() {
  mkfifo "$work/records" "$work/acks"
  "$@" <"$work/records" >"$work/acks" 2>"$work/logs/writer" &
  writer=$! committed=0
  exec {records}>"$work/records" {acks}<"$work/acks"
}

# commit WHAT: the next number, as a record.
commit() {
  local lsn=
  echo $((++committed)) >&"$records"
  read -r -t 60 -u "$acks" lsn || true
  expect "$1" "$lsn" "$committed"
}

# finish_writer COMMAND...: with the command that reads the log.
finish_writer() {
  local code=0
  kill -TERM "$writer"
  wait "$writer" || code=$?
  expect "the writer closes, and ends by its signal" "$code" 143
  expect "every record is read back" "$("$@")" "$(seq "$committed")"
}
