# Targets: cpu (the default) and cuda. See docs/deployment.md.
# Any glibc image will do as the base, if its python3 is 3.11 or later and has venv.
ARG BASE=python:3.13-slim

FROM ${BASE} AS builder
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ONLY_BINARY=:all:
WORKDIR /src
COPY requirements/ requirements/
# The build tools have an environment of their own, so that the one shipped holds none.
RUN python3 -m venv /opt/tools \
    && /opt/tools/bin/pip install --no-deps -r requirements/build.txt \
    && python3 -m venv --without-pip /opt/lrn

FROM builder AS wheel
COPY pyproject.toml README.md ./
COPY service/ service/
RUN /opt/tools/bin/hatchling build --target wheel --directory /wheel

# With --no-index, pins that no longer satisfy pyproject.toml fail the build.
FROM builder AS cuda-packages
ARG CUDA=13
RUN /opt/tools/bin/pip --python /opt/lrn install --no-deps -r "requirements/cuda${CUDA}.txt"
COPY --from=wheel /wheel /wheel
RUN /opt/tools/bin/pip --python /opt/lrn install --no-index -f /wheel "lrn-service[cuda${CUDA}]"

FROM builder AS cpu-packages
RUN /opt/tools/bin/pip --python /opt/lrn install --no-deps -r requirements/cpu.txt
COPY --from=wheel /wheel /wheel
RUN /opt/tools/bin/pip --python /opt/lrn install --no-index -f /wheel "lrn-service[fast]"

FROM ${BASE} AS runtime
COPY deploy/healthcheck.py /opt/healthcheck.py
RUN chmod 644 /opt/healthcheck.py \
    && groupadd --gid 10001 lrn \
    && useradd --uid 10001 --gid 10001 --home-dir /var/cache/lrn --shell /usr/sbin/nologin lrn \
    && install -d -o 10001 -g 10001 /var/cache/lrn
# Everything that is written goes to one mount. CuPy compiles in a temporary folder.
ENV PATH=/opt/lrn/bin:/usr/local/bin:/usr/bin:/bin \
    LRN_HOST=0.0.0.0 \
    HOME=/var/cache/lrn \
    TMPDIR=/var/cache/lrn \
    NUMBA_CACHE_DIR=/var/cache/lrn/numba \
    CUPY_CACHE_DIR=/var/cache/lrn/cupy
VOLUME /var/cache/lrn
# A number, because Kubernetes cannot verify runAsNonRoot from a name.
USER 10001:10001
EXPOSE 8000
# The server is not ready until it has compiled its common kernels.
HEALTHCHECK --interval=10s --timeout=5s --start-period=300s \
    CMD ["python", "-I", "/opt/healthcheck.py"]
CMD ["lrn", "serve"]

FROM runtime AS cuda
COPY --from=cuda-packages /opt/lrn /opt/lrn
# Not auto: a container that was given no GPU should stop, not serve slowly.
ENV LRN_BACKEND=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=cpu-packages /opt/lrn /opt/lrn
ENV LRN_BACKEND=numba
