FROM python:3.11-slim AS build
RUN python -m venv /opt/tailwatch
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY pipelines pipelines
COPY dashboards dashboards
COPY service service
# "[scale]" adds S3 and Ray.
ARG EXTRAS=""
RUN /opt/tailwatch/bin/pip install --no-cache-dir --constraint constraints.txt ".$EXTRAS"

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home tailwatch && install -d -o tailwatch -g tailwatch /data
COPY --from=build /opt/tailwatch /opt/tailwatch
ENV PATH=/opt/tailwatch/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8480
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8480/healthz', timeout=4)"]
ENTRYPOINT ["tailwatch"]
# Listening beyond loopback needs TAILWATCH_TOKEN.
CMD ["serve", "--host", "0.0.0.0", "--data", "/data"]
