"""`--transport relay`: inference on `sidecar.http2`, and all else piped to grpcio."""
