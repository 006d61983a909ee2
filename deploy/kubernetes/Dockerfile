# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t mgdense:local .
FROM python:3.11-slim

# The CUDA extras bring the toolkit's libraries, and the node supplies the driver.
ARG EXTRAS=cu13
COPY pyproject.toml README.md /src/
COPY mgdense /src/mgdense
RUN pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}" && rm -r /src
COPY deploy/hosts /opt/mgdense

# CuPy keeps compiled kernels in the home folder.
RUN useradd --create-home --uid 1000 mgdense
USER 1000
WORKDIR /home/mgdense
ENV MGDENSE_CERTS=/etc/mgdense NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["mgdense", "info"]
