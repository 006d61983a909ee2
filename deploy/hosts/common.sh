# Sourced by the start scripts. Sets `protocol`, and points Dask's configuration at the TLS files.
# shellcheck shell=bash

fail() {
  echo "${0##*/}: $*" >&2
  exit 2
}

protocol=${MGDENSE_PROTOCOL:-tls}
case $protocol in
  tls)
    for file in ca.pem cert.pem key.pem; do
      [[ -n ${MGDENSE_CERTS:-} && -r $MGDENSE_CERTS/$file ]] ||
        fail "cannot read $file; set MGDENSE_CERTS to a folder made by deploy/hosts/certificates"
    done
    certs=$(realpath -- "$MGDENSE_CERTS")
    # With this, an argument that names tcp:// is an error instead of an open port.
    export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
    export DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$certs/ca.pem
    for role in SCHEDULER WORKER CLIENT; do
      export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$certs/cert.pem"
      export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$certs/key.pem"
    done
    ;;
  ucx)
    echo "${0##*/}: UCX is not encrypted or authenticated: whoever reaches it can run code" >&2
    export UCX_LOG_FILE=${UCX_LOG_FILE:-stderr} # standard output is for the result
    ;;
  *) fail "MGDENSE_PROTOCOL is '$protocol'; use tls or ucx" ;;
esac
