"""MLServer as a node's runtime. It is used as it comes, through the package `launcher`."""
