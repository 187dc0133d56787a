# The same federation with the sites on NVIDIA GPUs. It needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f deploy/gpu.yml up

x-gpu: &gpu
  restart: on-failure:3 # a site exits after a CUDA error that only a new process clears
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  provision:
    build:
      args:
        TORCH_INDEX: ${NUCFL_TORCH_INDEX:-https://pypi.org/simple} # PyPI's Linux build has CUDA
  a: *gpu
  b: *gpu
  c: *gpu
