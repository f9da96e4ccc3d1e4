"""What every layer above may use: logs, metrics, TLS, units, addresses and concurrency."""
