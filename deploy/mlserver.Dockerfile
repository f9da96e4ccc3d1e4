# MLServer from PyPI, for the chart's mlserver.image. From the repository's root:
#   docker build -f deploy/mlserver.Dockerfile --build-arg PACKAGES=scikit-learn==1.9.1 -t mlserver .
# BASE is a Debian image with `python` 3.9 to 3.12, and pip.
ARG BASE=python:3.12-slim
FROM $BASE

# LightGBM's wheel needs OpenMP.
RUN mkdir -p /var/lib/apt/lists /var/cache/apt \
    && apt-get update && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

ARG FORMATS="sklearn xgboost lightgbm mlflow"
# More arguments for pip. A pickle needs the versions of the libraries that wrote it.
ARG PACKAGES=""
# MLServer's workers crash with a later uvloop. OpenTelemetry's two packages have only
# pre-releases, among which pip finds no match by itself.
RUN python -m venv --without-pip /opt/mlserver \
    && pip --python /opt/mlserver/bin/python install --no-cache-dir mlserver==1.7.1 uvloop==0.21.0 \
        opentelemetry-instrumentation-fastapi==0.67b1 opentelemetry-instrumentation-grpc==0.67b1 \
        $(for format in $FORMATS; do echo mlserver-$format==1.7.1; done) $PACKAGES \
    && useradd --uid 1000 --user-group mlserver
ENV PATH=/opt/mlserver/bin:$PATH
USER 1000:1000
