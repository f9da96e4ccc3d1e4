"""The request path: from a caller's bytes to a copy, and back.

entry      what every way in passes first
service    the meaning of each of Triton's calls
router     carries out `mesh.traffic.request`
streams    carries out `mesh.traffic.stream`
host       the last step, into a copy on this node
"""
