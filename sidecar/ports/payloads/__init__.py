"""Payload logs: a share of the requests, with their replies, go to a sink as KServe's logger sends
them. Only a sidecar that has `--payload-sink` imports this.

    sampling   keeps references to what a request and its reply are made of, at the entry node
    sink       queues them once the call has ended, and posts them as CloudEvents
    bodies     makes JSON of them, in a thread
"""
