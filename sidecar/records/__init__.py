"""The mesh's records in etcd: their keys and bytes, the view of them, and this node's own."""
