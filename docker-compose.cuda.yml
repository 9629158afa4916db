# The backend on this machine's NVIDIA GPUs, which needs the NVIDIA Container Toolkit. See docs/models.md.
#   docker compose -f docker-compose.yml -f docker-compose.cuda.yml up --build
x-cuda: &cuda
  build:
    dockerfile: deploy/backend.cuda.Dockerfile
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  backend: *cuda
  replica: *cuda
