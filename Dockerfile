# Any glibc image whose `python` is 3.11 to 3.13 and can make a virtual environment.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
# "otel" adds OpenTelemetry tracing.
ARG EXTRA=""
WORKDIR /src
COPY deploy/requirements/ requirements/
# pip and the build backend have an environment of their own, which stays out of the final image.
RUN python -m venv /opt/tools \
 && python -m venv --without-pip /opt/gateway \
 && /opt/tools/bin/pip install --no-cache-dir --require-hashes --only-binary :all: -r requirements/build.txt \
 && /opt/tools/bin/pip --python /opt/gateway/bin/python install --no-cache-dir --require-hashes --only-binary :all: \
      -r requirements/runtime.txt ${EXTRA:+-r requirements/$EXTRA.txt}
COPY pyproject.toml README.md ./
COPY gateway/ gateway/
# With no index, this step fails if the pins do not satisfy pyproject.toml.
RUN /opt/tools/bin/hatchling build --target wheel \
 && /opt/tools/bin/pip --python /opt/gateway/bin/python install --no-cache-dir --no-index dist/*.whl

FROM ${BASE_IMAGE}
COPY --from=build /opt/gateway /opt/gateway
ENV PATH=/opt/gateway/bin:$PATH \
    GATEWAY_LISTEN=0.0.0.0:8080
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["gateway", "health"]
# No shell in between: the gateway is process 1 and receives SIGTERM itself.
ENTRYPOINT ["gateway"]
CMD ["serve"]
