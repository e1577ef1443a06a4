# docker build -t draftgate .                      the gateway alone, for engines that run elsewhere
# docker build -t draftgate-rocm --target rocm .   with vLLM, so that it launches and retunes them
ARG PYTHON_IMAGE=python:3.12-slim
ARG VLLM_IMAGE=vllm/vllm-openai-rocm:v0.35.0

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY policies policies
COPY engines engines
COPY gateway gateway
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /opt/wheel .

# Runs as root, as vLLM's image does: the groups that own the GPU devices differ between hosts.
FROM ${VLLM_IMAGE} AS rocm
COPY --from=wheel /opt/wheel /opt/wheel
# An environment of its own leaves vLLM's pins alone.
RUN python3 -m pip install --no-cache-dir --target /opt/uv uv \
    && /opt/uv/bin/uv venv --no-cache --python python3 /opt/draftgate \
    && /opt/uv/bin/uv pip install --no-cache --python /opt/draftgate "$(ls /opt/wheel/*.whl)[kubernetes,otel]" \
    && rm -r /opt/uv
ENV DRAFTGATE_SERVER__HOST=0.0.0.0 \
    DRAFTGATE_SERVER__PORT=8000 \
    XDG_STATE_HOME=/var/lib \
    VLLM_NO_USAGE_STATS=1
EXPOSE 8000
HEALTHCHECK --start-period=30s CMD ["python3", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['DRAFTGATE_SERVER__PORT'])); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["/opt/draftgate/bin/draftgate"]
CMD ["serve", "--config", "/etc/draftgate/policy.yaml"]

FROM wheel AS environment
RUN python3 -m venv --without-pip /opt/draftgate \
    && python3 -m pip --python /opt/draftgate/bin/python install --no-cache-dir "$(ls /opt/wheel/*.whl)[kubernetes,otel]"

FROM ${PYTHON_IMAGE} AS gateway
COPY --from=environment /opt/draftgate /opt/draftgate
RUN mkdir -p /var/lib/draftgate && chown 10001:10001 /var/lib/draftgate
USER 10001:10001
ENV DRAFTGATE_SERVER__HOST=0.0.0.0 \
    DRAFTGATE_SERVER__PORT=8000 \
    XDG_STATE_HOME=/var/lib
EXPOSE 8000
HEALTHCHECK --start-period=30s CMD ["python3", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['DRAFTGATE_SERVER__PORT'])); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["/opt/draftgate/bin/draftgate"]
CMD ["serve", "--config", "/etc/draftgate/policy.yaml"]
