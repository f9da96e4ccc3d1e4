"""`--transport relay`: unary ModelInfer on `sidecar.http2`, and all else piped to grpcio."""
