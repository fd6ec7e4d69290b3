# Untested: this image has never been built. docs/server.md shows how to run it.
FROM python:3.13-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/inferry && /opt/inferry/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/inferry /opt/inferry
RUN useradd --create-home --home-dir /data --uid 1000 inferry
USER inferry
ENV PATH=/opt/inferry/bin:$PATH \
    HF_HOME=/data/hub \
    INFERRY_CACHE=/data/cache \
    INFERRY_STATE=/data/state
VOLUME /data
EXPOSE 8642
ENTRYPOINT ["inferry"]
# It listens off loopback, so it starts only with INFERRY_API_KEY set.
CMD ["serve", "--host", "0.0.0.0"]
