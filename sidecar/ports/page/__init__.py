"""The status page: static files, one document that they poll, and Retry."""

from sidecar.ports.page.site import routes
from sidecar.ports.page.survey import Survey

__all__ = ["Survey", "routes"]
