# One image for the server and the sites. Build it from the repository's root.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG PIP_OPTIONS=
ENV PIP_FIND_LINKS=/wheels PIP_NO_CACHE_DIR=1 PATH=/opt/nucfl/bin:$PATH
COPY deploy/wheels /wheels
# A base image's own PyTorch, such as a Jetson's, is kept.
RUN python3 -m venv --system-site-packages /opt/nucfl \
    && pip install ${PIP_OPTIONS} --index-url ${TORCH_INDEX} torch torchvision
COPY pyproject.toml README.md /source/
COPY nucfl /source/nucfl
ARG EXTRAS=
RUN pip install ${PIP_OPTIONS} "/source${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
COPY --from=build /opt/nucfl /opt/nucfl
# PyTorch and Matplotlib want a user name and a home, whichever user id the container is given.
ENV PATH=/opt/nucfl/bin:$PATH USER=nucfl HOME=/tmp PYTHONUNBUFFERED=1
# A site refuses to start unless a folder is mounted there.
ENV NUCFL_HOME=/nucfl-home NUCFL_HOME_IS_MOUNT=1
# Decoded images and backbones are large, and /tmp may be in memory.
ENV NUCFL_CACHE=/cache/rows HF_HOME=/cache/huggingface
RUN mkdir -m 1777 /cache
VOLUME /cache
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["nucfl"]
