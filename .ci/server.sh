# shellcheck shell=bash
# What the with-* scripts share. Each defines `start`, which starts its server with its files in $directory, sets $pid,
# and makes the bucket. Then it calls `serve`.

if (($# == 0)); then
  echo "usage: $0 COMMAND..." >&2
  exit 2
fi

directory=$(mktemp -d)
pid=
stop() {
  if [[ -n $pid ]]; then
    # Its data is about to be removed, so there is no clean shutdown to wait for.
    kill -KILL "$pid" 2>/dev/null || true
    wait "$pid" 2>/dev/null || true
    pid=
  fi
}
trap 'stop; rm -rf "$directory"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

# The developer's own settings must not send a test to a real bucket, or through a proxy.
unset "${!AWS_@}" "${!AZURE_@}" "${!AZURITE_@}" "${!MINIO_@}" "${!GARAGE_@}" BTRLOG_INSTANCE_ROLE
export NO_PROXY=127.0.0.1${NO_PROXY:+,$NO_PROXY} no_proxy=127.0.0.1${no_proxy:+,$no_proxy}
export AWS_REGION=us-east-1 BTRLOG_TEST_S3=s3://btrlog-test
# Some tests make a single attempt, which must not time out on a busy machine.
export BTRLOG_REQUEST_TIMEOUT=15

# serve NAME COMMAND... Tries three times, because the ports are picked at random.
serve() {
  if ! { start || start || start; }; then
    echo "$1 did not start. Its log:" >&2
    cat "$directory/log" >&2
    exit 1
  fi
  BTRLOG_TEST_SERVER=$1 "${@:2}"
}
