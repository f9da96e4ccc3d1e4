"""The request path: from a caller's bytes to a copy, and back.

entry        what every way in passes first
service      the meaning of each of Triton's calls
router       starts a request on its way
delivery     carries out `mesh.traffic.request`
streams      carries out `mesh.traffic.stream`
generations  the requests behind `generate` and the OpenAI routes
streamed     one request of either
lanes        the streams to copies
host         the last step, into a copy on this node
"""
