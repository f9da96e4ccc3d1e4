# Stands in for NVIDIA's image with the Triton of NVIDIA's wheel, and for etcd's with Debian's etcd.
ARG BASE
FROM $BASE
ARG TRITON=/opt/triton/lib/python3.11/site-packages/pytriton/tritonserver
RUN python -m venv --without-pip /opt/triton \
    && pip --python /opt/triton/bin/python install --no-cache-dir --no-deps nvidia-pytriton==0.7.0 'numpy<2' \
    && install $TRITON/python_backend_stubs/3.11/triton_python_backend_stub $TRITON/backends/python/ \
    && chmod +x $TRITON/bin/tritonserver \
    && mkdir /opt/tritonserver && ln -s $TRITON/backends /opt/tritonserver/backends \
    && useradd --uid 1000 --user-group triton-server
ENV PATH=/opt/triton/bin:$TRITON/bin:/usr/bin:/bin
# As the pods' sandbox image.
CMD ["sleep", "infinity"]
