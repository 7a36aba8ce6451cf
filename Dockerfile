# Any image with Python 3.11 or newer and its venv module will do.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

# Dependencies come first, so that a change to the source does not install them again.
COPY requirements/build.txt requirements/runtime.txt ./
RUN python3 -m venv /opt/build \
    && /opt/build/bin/pip install --no-deps -r build.txt \
    && python3 -m venv /opt/tensorwell \
    && /opt/tensorwell/bin/pip install --no-deps -r runtime.txt

COPY pyproject.toml README.md ./
COPY core core
COPY clients clients
COPY service service
RUN /opt/build/bin/hatchling build --target wheel \
    && /opt/tensorwell/bin/pip install --no-deps dist/*.whl \
    && /opt/tensorwell/bin/pip check
COPY deploy/healthcheck.py /opt/tensorwell/
# A checkout made under a strict umask is still readable by the user below.
RUN chmod a+r /opt/tensorwell/healthcheck.py

FROM ${BASE_IMAGE}
RUN echo 'tensorwell:x:10001:10001::/nonexistent:/usr/sbin/nologin' >> /etc/passwd \
    && echo 'tensorwell:x:10001:' >> /etc/group \
    && install -d -o 10001 -g 10001 /var/backups/tensorwell
COPY --from=build /opt/tensorwell /opt/tensorwell
ENV PATH=/opt/tensorwell/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TENSORWELL_DIR=/dev/shm/tensorwell \
    TENSORWELL_HOST=0.0.0.0
# By number, which is how Kubernetes verifies runAsNonRoot.
USER 10001:10001
EXPOSE 8470
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s --retries=6 \
    CMD ["python", "-I", "/opt/tensorwell/healthcheck.py"]
CMD ["tensorwell", "serve"]
