# The sidecar's image. From the repository's root:
#   docker build -f deploy/Dockerfile -t triton-mesh .
FROM python:3.12-slim AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY mesh /source/mesh
COPY sidecar /source/sidecar
RUN python -m venv /app && /app/bin/pip install --no-cache-dir -c /source/constraints.txt /source

FROM python:3.12-slim
COPY --from=build /app /app
ENV PATH=/app/bin:$PATH
USER 1000:1000
EXPOSE 8033 8090
ENTRYPOINT ["triton-mesh"]
CMD ["run"]
