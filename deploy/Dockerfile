# One image for the head and its nodes. From the repository's root:
#   docker build --file deploy/Dockerfile --tag REGISTRY/ebbtide:0.1.0 .
# Clients must have the same Python minor version.
ARG PYTHON=3.12
FROM python:${PYTHON}-slim

COPY pyproject.toml README.md LICENSE /tmp/ebbtide/
COPY src /tmp/ebbtide/src
RUN pip install --no-cache-dir '/tmp/ebbtide[all]' \
    && rm -rf /tmp/ebbtide \
    && useradd --uid 10001 --create-home ebbtide

# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/ebbtide
EXPOSE 7711
CMD ["ebbtide", "head", "--listen", "0.0.0.0:7711"]
