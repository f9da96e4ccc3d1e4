"""The status page: static files, one document that they poll, and Retry."""

from sidecar.page.site import routes

__all__ = ["routes"]
