"""Installs the packages of a model's `requirements.txt` among its revision's files.

`requirements` reads the file, `index` runs uv on it, and `installer` puts the result in the cache.
"""
