# Source it before running uv or conda-forge's curl. They bring their own certificates, which lack any that the
# system's administrator has added.
for bundle in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt; do
  if [[ -f $bundle ]]; then export SSL_CERT_FILE=${SSL_CERT_FILE:-$bundle}; fi
done
